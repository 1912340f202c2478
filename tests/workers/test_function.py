import asyncio
import os
import signal
import subprocess
import sys
import threading
from contextlib import asynccontextmanager
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest

from fanfold import Fleet
from fanfold.core.errors import UsageError
from fanfold.core.protocols import Assignment, Grants, IsolationOptions, WorkerOptions
from fanfold.core.values import Reason, Usage
from fanfold.isolation.in_process import TaskIsolation, ThreadIsolation, still_running
from fanfold.isolation.process import ProcessIsolation
from fanfold.testing.worker_conformance import RecordingLink
from fanfold.workers.function.inspection import check_function, identity
from fanfold.workers.function.worker import CallableWorker
from fanfold.workers.shell import ShellWorker
from tests.running import alive, eventually, pid_in, until
from tests.workers import callables

LEVELS = {"task": TaskIsolation, "thread": ThreadIsolation, "process": ProcessIsolation}
SCRIPT = """
import asyncio, pathlib
from fanfold.core.protocols import Assignment
from fanfold.isolation.process import ProcessIsolation
from fanfold.workers.function.inspection import check_function
from fanfold.workers.function.worker import CallableWorker
from tests.workers.callables import lingers

class Link:
    log = doing = alive = lambda *_: None

def work(job):
    return lingers(job)

async def main():
    check_function(work, "process")
    async with ProcessIsolation().open(pathlib.Path.cwd(), pathlib.Path.cwd()) as place:
        print(await CallableWorker(work).run(Assignment(prompt="", place=place), Link()))
"""


@asynccontextmanager
async def attempts(level, root, **options):
    isolation = LEVELS[level](IsolationOptions(**options))

    async def attempt(function, prompt="", link=None, **given):
        async with isolation.open(root, root, Grants(env={"SLUG": "mine", "TMPDIR": str(root)})) as place:
            assignment = Assignment(prompt=prompt, place=place, **given)
            return await CallableWorker(function).run(assignment, link or RecordingLink())

    try:
        yield attempt
    finally:
        if level == "process":
            await isolation.aclose()


def script(folder, ending):
    (folder / "flow.py").write_text(SCRIPT + ending)
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    return subprocess.Popen(
        [sys.executable, "flow.py"], cwd=folder, env=env, stderr=subprocess.PIPE, text=True
    )


@pytest.mark.parametrize("level", LEVELS)
async def test_a_function_works_reports_returns_and_fails_alike_at_every_level(level, tmp_path):
    async with attempts(level, tmp_path) as attempt:
        for function in [callables.reports_later] + [callables.reports] * (level != "task"):
            check_function(function, level)
            link = RecordingLink()
            outcome = await attempt(function, function.__name__, link, follow_up="again")
            assert (outcome.text, outcome.value, outcome.failure) == ("mine again", "mine again", None)
            assert (link.transcript, link.usage) == ("one\n", Usage(30, 3, 0.75))
            assert (tmp_path / "made").read_text() == function.__name__

        model = "__import__('pydantic').create_model('M', n=(int, 3))()"
        for source, text, value in [
            ("None", "", None),
            ("0", "0", 0),
            ("'답' * 100_000", "답" * 100_000, "답" * 100_000),
            ("[Finding(3, datetime.date(2020, 1, 2))]", None, [{"line": 3, "on": "2020-01-02"}]),
            (model, '{"n": 3}', {"n": 3}),
        ]:
            outcome = await attempt(callables.evaluates, source)
            assert (outcome.failure, outcome.value) == (None, value)
            assert text in (None, outcome.text)

        link = RecordingLink()
        outcome = await attempt(callables.evaluates, "1 / 0", link)
        assert outcome.failure == Reason("exception", "ZeroDivisionError: division by zero")
        assert "in evaluates" in link.transcript
        for source, code in [
            ("sys.exit(2)", "exception"),
            ("job.spent(-1)", "exception"),
            ("object()", "bad_result"),
            ("float('nan')", "bad_result"),
            ("'x' * 2**23", "bad_result"),
        ]:
            assert (await attempt(callables.evaluates, source)).failure.code == code


async def test_calls_share_one_import_and_each_has_its_own_process_folder_and_log(tmp_path):
    links = [RecordingLink() for _ in range(4)]
    async with attempts("process", tmp_path) as attempt:
        outcomes = await asyncio.gather(*(attempt(callables.whereabouts, link=link) for link in links))
    (server,) = {outcome.value[0] for outcome in outcomes}
    assert len({os.getpid(), server, *(outcome.value[1] for outcome in outcomes)}) == 6
    assert [outcome.value[2:] for outcome in outcomes] == [[str(tmp_path), str(tmp_path), ""]] * 4
    assert [link.transcript for link in links] == ["out\nerr\n"] * 4
    assert not alive(server)


async def test_one_that_segfaults_eats_or_spins_fails_alone_with_the_cause(tmp_path):
    sources = ["segfault()", "eat()", "spin()", "os._exit(0)", "time.sleep(1) or 'fine'"]
    async with attempts("process", tmp_path, memory=80 * 2**20, cpu_time=0.6) as attempt:
        *failed, sibling = await asyncio.gather(*(attempt(callables.evaluates, text) for text in sources))
    assert [outcome.failure.code for outcome in failed] == ["crashed", "memory", "cpu_time", "no_result"]
    for outcome, cause in zip(failed, ["SIGSEGV", "--memory", "--cpu-time"], strict=False):
        assert cause in outcome.failure.message
    assert (sibling.text, sibling.failure) == ("fine", None)


async def test_a_shell_command_that_passes_a_limit_is_not_taken_for_a_crash(tmp_path):
    async with ProcessIsolation(IsolationOptions(cpu_time=0.1)).open(tmp_path, tmp_path) as place:
        assignment = Assignment(prompt="while :; do :; done", place=place)
        failure = (await ShellWorker(WorkerOptions()).run(assignment, RecordingLink())).failure
    assert failure.code == "cpu_time" and "fanfold: killed" in failure.message


async def test_a_call_outlasts_the_fork_server_and_cancelling_it_ends_all_that_it_started(tmp_path):
    async with attempts("process", tmp_path) as attempt:
        going = asyncio.create_task(attempt(callables.lingers))
        call, stray, server = [
            await asyncio.to_thread(pid_in, tmp_path / name) for name in ("call", "stray", "server")
        ]
        os.kill(server, signal.SIGKILL)
        await eventually(lambda: not Path(f"/proc/{server}").exists() and not alive(server))
        assert (await attempt(callables.evaluates, "6 * 7")).value == 42
        assert alive(call) and alive(stray)
        going.cancel()
        await asyncio.wait([going])
        assert not alive(call) and not alive(stray)


@pytest.mark.parametrize(
    "trouble", ["1 / 0", "os._exit(1)", "open(__file__ + '.hung', 'w'); time.sleep(300)"]
)
async def test_an_import_that_fails_or_hangs_in_the_server_holds_nothing_up(tmp_path, monkeypatch, trouble):
    source = f"import os, time\nif os.getpid() != {os.getpid()}: {trouble}\ndef work(job): pass\n"
    (tmp_path / "troubled.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "troubled", None)  # So that it is forgotten afterwards.
    del sys.modules["troubled"]
    async with attempts("process", tmp_path) as attempt:
        going = asyncio.create_task(attempt(import_module("troubled").work))
        if "hung" in trouble:
            await eventually((tmp_path / "troubled.py.hung").exists)
            going.cancel()
            await asyncio.wait([going])
            assert going.cancelled()
        else:
            assert ("ZeroDivisionError" if "/" in trouble else "server died") in (await going).failure.message


def test_a_scripts_own_function_runs_and_does_not_outlive_the_killed_script(tmp_path):
    with script(tmp_path, "if __name__ == '__main__':\n    asyncio.run(main())") as coordinator:
        try:
            pids = [pid_in(tmp_path / name) for name in ("call", "stray", "server")]
        finally:
            coordinator.kill()
    until(lambda: not any(map(alive, pids)))


@pytest.mark.parametrize(
    ("ending", "advice"),
    [
        ("asyncio.run(main())", "Start the run under"),
        ("if __name__ == '__main__':\n    def work(job): pass\n    asyncio.run(main())", "Move it above"),
    ],
)
def test_a_script_that_cannot_be_imported_again_is_refused(tmp_path, ending, advice):
    with script(tmp_path, ending) as coordinator:
        assert advice in coordinator.stderr.read()


async def test_a_stopped_thread_is_abandoned_and_known_to_hold_its_tree_until_it_ends(tmp_path):
    began, release, link, after = threading.Event(), threading.Event(), RecordingLink(), []

    def stuck(job):
        began.set()
        release.wait(60)
        with pytest.raises(asyncio.CancelledError):
            job.log("too late")
        after.append("raised")

    async with attempts("thread", tmp_path) as attempt:
        going = asyncio.create_task(attempt(stuck, link=link))
        await eventually(began.is_set)
        going.cancel()
        await asyncio.wait([going])
    ended = still_running(tmp_path)
    assert going.cancelled() and not ended.done() and not still_running(tmp_path / "other")
    release.set()
    await asyncio.wrap_future(ended)
    assert (after, link.transcript, still_running(tmp_path)) == (["raised"], "", None)


@pytest.mark.parametrize("level", ["task", "thread"])
async def test_a_stopped_async_function_is_cancelled(level, tmp_path):
    began, cancelled = threading.Event(), threading.Event()

    async def waits(job):
        try:
            began.set()
            await asyncio.sleep(300)
        finally:
            cancelled.set()

    async with attempts(level, tmp_path) as attempt:
        going = asyncio.create_task(attempt(waits))
        await eventually(began.is_set)
        going.cancel()
        await asyncio.wait([going])
    assert going.cancelled()
    await eventually(cancelled.is_set)


@pytest.mark.parametrize(
    ("function", "level", "advice"),
    [
        (callables.reports, "task", "Use the isolation thread"),
        (lambda job: None, "process", "or use the isolation thread"),
        (partial(callables.reports_later, job=None), "task", "must take one argument"),
        (partial(print, threading.Lock()), "process", "can be pickled"),
        (callables.reports, "sandbox", "task, thread or process"),
        (3, "thread", "not int"),
    ],
)
def test_a_function_that_cannot_work_at_a_level_is_refused(function, level, advice):
    with pytest.raises(UsageError, match=advice):
        check_function(function, level)


def test_identity_follows_the_code_and_arguments_and_nothing_else():
    def compiled(body):
        scope = {}
        exec(f"def work(job): return {body}", scope)
        return scope["work"]

    def each():
        given = [1, "1", {"a": 1}, {"a": 2}, callables.Finding(1, None), callables.Finding(2, None), object()]
        functions = [compiled("1"), compiled("2"), callables.eat, callables.spin, lambda _: 1, lambda _: 2]
        return functions + [partial(callables.reports, option=value) for value in given]

    first, second = each(), each()
    assert [*map(identity, first)] == [*map(identity, second)]
    assert len({*map(identity, first)}) == len(first)
    assert identity(partial(print, {1, 9})) == identity(partial(print, {9, 1}))
    assert identity(callables.eat).startswith("tests.workers.callables.eat:")


@pytest.mark.thorough
async def test_in_a_run_the_siblings_of_failed_functions_land(repo):
    sources = ["segfault()", "eat()", "spin()", "(job.folder / 'made').write_text(job.env['FANFOLD_SLUG'])"]
    async with Fleet(worker=callables.evaluates, isolation="process", memory="128MiB", cpu_time=1) as fleet:
        *failed, sibling = await asyncio.gather(*map(fleet.agent, sources))
    assert [receipt.reason.code for receipt in failed] == ["crashed", "memory", "cpu_time"]
    assert (sibling.merge, sibling.files) == ("merged", ("made",))
