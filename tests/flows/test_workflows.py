"""Scripts, and what `map` does with its answers."""

import asyncio
import csv
import json
import signal

import pytest

import fanfold as api
from fanfold.testing import Hang, Refuse
from tests.repos import git
from tests.running import NATIVE, checkout, fanfold, report, start, until

HEAD = "from fanfold import *\n\n"
TWO_STAGES = """
options = {"read_only": True, "jobs": 16}

async def main(args):
    prompts = [f"find {n}" for n in range(100)]
    prompts[7] = args.get("seventh", prompts[7])
    found = await pipeline(prompts, agent, lambda first: agent(f"confirm {first.summary}"))
    return [receipt.summary for receipt in found]
"""


def script(folder, text, name="flow.py"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(HEAD + text)
    return folder / name


@pytest.mark.thorough
def test_two_hundred_agents_killed_half_way_repeat_nothing_and_an_edit_reaches_only_its_dependants(
    repo, scripted, tmp_path
):
    hang = [True]
    model = scripted(
        lambda request: (
            Hang() if hang[0] and len(model.requests) > 100 else f"<{request.prompt.splitlines()[0]}>"
        )
    )
    flow = script(tmp_path, TWO_STAGES)
    with start("run", flow, "--model", NATIVE) as process:
        until(lambda: len(model.requests) == 116)
        process.send_signal(signal.SIGKILL)
    answered = [request.prompt for request in model.requests[:100]]
    hang[0] = False
    result = report("resume", cwd=repo)
    again = [request.prompt.splitlines()[0] for request in model.requests[116:]]
    assert len(again) == 100 and not set(again) & set(answered)
    assert result["value"] == [f"<confirm <find {n}>>" for n in range(100)]
    flow.write_text(flow.read_text().replace('args.get("seventh", prompts[7])', '"seek 7"'))
    assert report("resume")["value"][7] == "<confirm <seek 7>>"
    assert [request.prompt for request in model.requests[216:]] == ["seek 7", "confirm <seek 7>"]


@pytest.mark.thorough
def test_an_edited_writer_leaves_the_branch_and_the_others_land_again_unpaid(repo, marks):
    text = """
async def main(args):
    print("noise")
    await agent('echo once >> "$MARKS/ran"; touch kept')
    return (await agent(f"touch {args['name']}")).files
"""
    script(repo, text, ".fanfold/workflows/make_files.py")
    fanfold("trust", "--yes")
    before = checkout(repo)
    assert report("run", "make-files", "--worker", "shell", "--arg", "name=old")["value"] == ["old"]
    result = report("resume", "--arg", "name=new")
    assert git(repo, "diff", "--name-only", "main", result["branch"]).split() == ["kept", "new"]
    assert (marks / "ran").read_text() == "once\n" and checkout(repo) == before


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        ("def main(args): pass", 2, "async def main"),
        ("async def main(:", 2, "SyntaxError"),
        ("options = {'job': 1}\nasync def main(): pass", 2, "'jobs'"),
        ("async def main(args): args['glob']", 2, "flow.py:3: This workflow needs --arg glob="),
        ("import asyncio\nasync def main(): raise asyncio.CancelledError", 1, "raised asyncio"),
        ("async def main():\n    spawn('sleep 300')\n    1 / 0", 1, 'flow.py", line 5'),
    ],
)
def test_a_faulty_script_is_told_where(repo, tmp_path, text, code, words):
    done = fanfold("run", script(tmp_path, text), "--worker", "shell", code=code)
    assert words in done.stdout + done.stderr


@pytest.mark.thorough
def test_a_script_sees_its_budget_and_has_no_value_until_it_is_whole(repo, scripted, tmp_path):
    scripted(lambda request: "Yes.")
    text = """
async def main(args):
    phase("asking")
    for n in range(3):
        await agent(f"Ask {n}", read_only=True)
        log(f"{budget().tokens} left")
    return "all three"
"""
    done = fanfold("run", script(tmp_path, text), "--model", NATIVE, "--max-tokens", 200, "--json", code=3)
    assert json.loads(done.stdout)["value"] is None and "asking" in done.stderr and "80 left" in done.stderr
    assert fanfold("resume", "--max-tokens", 1000).stdout == "all three\n"


async def test_a_pipeline_has_no_barrier_keeps_order_and_ends_an_item_that_fails(repo):
    released = asyncio.Event()

    async def first(command):
        if command == "echo slow":
            await released.wait()
        return await api.agent(command)

    async with api.Fleet(worker="shell", read_only=True):
        found = await api.pipeline(
            ["echo slow", "false", "echo fast"], first, lambda r: released.set() or r.summary
        )
    assert (found[0], found[1].ok, found[2]) == ("slow", False, "fast")
    with pytest.raises(api.UsageError, match="async with Fleet"):
        await api.agent("true")


@pytest.mark.thorough
def test_map_reduces_its_answers_names_what_failed_and_writes_a_safe_row_an_item(repo, scripted, tmp_path):
    def reply(request):
        if request.prompt.startswith("Sum up"):
            return "Both are formulas."
        return Refuse(400) if "b" in request.prompt.split() else '=1+1\n"é"'

    model = scripted(reply)
    options = ["--model", NATIVE, "--read-only", "--reduce", "Sum up", "--output", tmp_path / "rows.csv"]
    done = fanfold("map", "Read {item}", "--from", "-", *options, input="a\nb\nc\n", code=1)
    assert done.stdout == "Both are formulas.\n\nNot included, because they failed: b\n"
    assert model.requests[-1].prompt.count("=1+1") == 1 and "from a, c" in model.requests[-1].prompt
    (tmp_path / "rows.csv").unlink()
    fanfold("resume", code=1)
    assert sum(request.prompt.startswith("Sum up") for request in model.requests) == 1
    with (tmp_path / "rows.csv").open(encoding="utf-8", newline="") as file:
        rows = [(row["item"], row["ok"], row["answer"]) for row in csv.DictReader(file)]
    assert rows == [("a", "true", '\'=1+1\n"é"'), ("b", "false", ""), ("c", "true", '\'=1+1\n"é"')]


def test_a_command_reduces_every_answer_once(repo, tmp_path):
    (items := tmp_path / "items.csv").write_text("name,n\na,2\nb,2\n")
    command = ["map", "echo {n}", "--from", items, "--worker", "shell", "--read-only"]
    rows = tmp_path / "rows.jsonl"
    assert report(*command, "--reduce", "awk '{s += $1} END {print s}'", "--output", rows)["value"] == "4"
    assert [json.loads(line)["answer"] for line in rows.read_text().splitlines()] == ["2", "2"]
    assert "would replace" in fanfold(*command, "--output", items, code=2).stderr


def test_a_reader_sees_what_has_landed_and_a_function_of_the_script_can_work(repo):
    text = """
def write(job):
    (job.folder / "README.md").write_text(job.prompt)

options = {"worker": write}

async def main():
    await agent("new")
    return (await agent("cat README.md", worker="shell", read_only=True)).summary
"""
    script(repo, text, ".fanfold/workflows/my-flow.py")
    fanfold("trust", "--yes")
    before = checkout(repo)
    assert report("run", "my-flow")["value"] == "new" and checkout(repo) == before


def test_a_script_that_retries_for_ever_ends_at_a_limit(repo, tmp_path):
    flow = script(tmp_path, "async def main():\n    while not (await agent('false')).ok: pass")
    assert report("run", flow, "--worker", "shell", "--max-agents", 2, code=3)["status"] == "paused"


BLOCKING = """
import asyncio, os, signal, time

class Finalized:
    def __del__(self):
        os.kill(os.getpid(), signal.SIGINT)

async def interrupted():
    os.kill(os.getpid(), signal.SIGTERM)

async def blocked():
    time.sleep(100)

async def main():
    try:
        {signal}
        time.sleep(100)
    finally:
        time.sleep(0.5)
        open({cleaned!r}, "w").close()
"""


@pytest.mark.parametrize(
    "sent",
    [
        pytest.param("os.kill(os.getpid(), signal.SIGINT)", id="in the script"),
        pytest.param("Finalized()", id="in a finalizer, which swallows exceptions"),
        pytest.param("await asyncio.gather(interrupted(), blocked())", id="before another task blocks"),
    ],
)
def test_a_signal_ends_a_script_that_blocks_and_lets_it_clean_up(repo, tmp_path, sent):
    flow = script(tmp_path, BLOCKING.format(signal=sent, cleaned=str(tmp_path / "cleaned")))
    with start("run", flow, "--worker", "shell") as process:
        assert process.wait(60) == 130
    assert (tmp_path / "cleaned").exists()
