"""Three nodes in network namespaces of their own land 60 tasks, whatever goes wrong."""

import json
import os
import subprocess
import time

import pytest

from fanfold.store.runs import list_runs
from tests.cluster.bed import NetworkBed
from tests.repos import git
from tests.running import FANFOLD, by_name, task_file, until

pytestmark = pytest.mark.thorough
NAMES = [f"t{number:02}" for number in range(60)]
# Each file must be there once, and name one node.
CHECK = "! cat t?? 2>/dev/null | grep -qv '^[abc]$'"


@pytest.fixture
def bed(tmp_path_factory, repo):
    folder = tmp_path_factory.mktemp("bed")
    (marks := folder / "marks").mkdir()
    with NetworkBed(folder, "abc", {"MARKS": str(marks)}) as bed:
        bed.marks = marks
        bed.start_server()
        bed.start_nodes("abc", "-j", 2)
        bed.fanfold = lambda *args: bed.start(
            "run", [*FANFOLD, *args], env=os.environ, stdout=subprocess.PIPE
        )
        yield bed
        assert "Traceback" not in "".join(map(bed.log, [*"abc", "run"]))


def landed_once(repo, running):
    result = json.loads(running.communicate()[0])
    assert (result["status"], result["verified"]) == ("done", True), [
        t for t in result["tasks"] if not t["ok"]
    ]
    log = git(repo, "log", "--format=%(trailers:key=Fanfold-Task,valueonly)", f"HEAD..{result['branch']}")
    assert sorted(log.split()) == NAMES
    for name, task in by_name(result).items():
        assert git(repo, "show", f"{result['branch']}:{name}") == task["node"]
    return result


@pytest.mark.timeout(400)
def test_each_task_lands_once_through_a_death_a_partition_and_two_restarts(bed, repo, tmp_path):
    def began(name):
        return (bed.marks / name).read_text().split() if (bed.marks / name).exists() else []

    def wave(number):
        """Its first six tasks hold every place, and wait. Returns those on each node."""
        held = NAMES[15 * number :][:6]
        until(lambda: all(map(began, held)), 120)
        return {node: [name for name in held if began(name)[-1] == node] for node in "abc"}

    def release(*names):
        for name in names:
            (bed.marks / f"go-{name}").touch()

    def state():
        return {agent.name: agent for agent in list_runs()[0][0].read().agents.values()}

    tasks = {}
    for number, name in enumerate(NAMES):
        work = f'test -e {name} && touch "$MARKS/carried-{name}"; echo $NODE | tee {name} >> "$MARKS/{name}"'
        waits = f'; until [ -e "$MARKS/go-{name}" ]; do sleep 0.1; done' if number % 15 < 6 else ""
        tasks[name] = {"prompt": work + waits, "after": NAMES[number // 15 * 15 - 15 : number // 15 * 15]}
    file = task_file(tmp_path, tasks, check=CHECK, allow_write=[str(bed.marks)], jobs=6)
    running = bed.fanfold("run", file, *bed.flags, "--json")

    # A node is killed. Its attempts go on elsewhere, from the work that it had pushed.
    on = wave(0)
    until(lambda: sum(ref.endswith("-wip") for ref in bed.refs()) == 6)
    bed.nodes["a"].kill()
    killed = time.time()
    release(*NAMES[:6])
    until(lambda: all(len(began(name)) == 2 for name in on["a"]))
    noticed = min(
        notice.at for notice in list_runs()[0][0].read().notices if "Node a was lost" in notice.text
    )
    print(f"the dead node was noticed after {noticed - killed:.1f} s")
    assert all((bed.marks / f"carried-{name}").exists() for name in on["a"])
    bed.start_nodes("a", "-j", 2)

    # A node is cut off, finishes, and comes back when others have done its tasks.
    stale = wave(1)["b"]
    bed.ip(None, "link set b0 down")
    release(*NAMES[15:21])
    until(lambda: all(state()[name].end for name in stale))
    bed.ip(None, "link set b0 up")
    until(lambda: all(any(ref.endswith(f"work/{state()[n].id}-1") for ref in bed.refs()) for n in stale), 120)

    wave(2)
    bed.server.kill()
    bed.server.wait()
    release(*NAMES[30:33])
    bed.start_server()
    release(*NAMES[33:36])

    # The coordinator is killed. Some attempts end before the resume, and some after.
    wave(3)
    running.kill()
    running.communicate()
    release(*NAMES[45:48])
    until(lambda: all(any(f"text/{state()[name].id}" in ref for ref in bed.refs()) for name in NAMES[45:48]))
    running = bed.fanfold("resume", "--json")
    until(lambda: all(state()[name].status == "done" for name in NAMES[45:48]))
    release(*NAMES[48:51])

    result = landed_once(repo, running)
    assert {task["node"] for task in result["tasks"]} == set("abc")
    assert [name for name in NAMES[45:] if len(began(name)) != 1] == []
    assert len(stale) == 2
    for name in stale:
        late = f"refs/fanfold/{result['run']}/_/attempts/{by_name(result)[name]['id']}-1-late"
        assert git(repo, "show", f"{late}:{name}") == "b" != by_name(result)[name]["node"]
    assert "this work did not land" in bed.fanfold("clean").communicate()[0].decode() and not bed.refs()
