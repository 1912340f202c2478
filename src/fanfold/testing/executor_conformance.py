"""What every `Executor` must do, seen through a `Fleet`. It needs pytest and pytest-asyncio."""

import asyncio
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from fanfold.core.events import Event, Progressed
from fanfold.fleet import Fleet
from fanfold.testing import Call, Reply, Request, Shell
from fanfold.testing.script import Script

__all__ = ["ExecutorConformance"]

Play = Callable[[Script], object]
_MODEL = "openai-chat:gpt-4o-mini"


def _git(*args: object) -> str:
    return subprocess.run(["git", *map(str, args)], capture_output=True, text=True, check=True).stdout.strip()


class _Doing:
    """Waits for an agent to show an activity."""

    def __init__(self, word: str) -> None:
        self._word = word
        self.seen = asyncio.Event()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Progressed) and self._word in event.detail:
            self.seen.set()


def _obey(request: Request) -> Reply:
    """Runs the last line that it was told, and answers with the result."""
    return f"Ran: {request.results[0]}" if request.step else Shell(request.last.splitlines()[-1])


@pytest.mark.asyncio
class ExecutorConformance:
    """Subclass it with two fixtures.

    `options` gives the run options that choose the executor, and makes a repository with one commit the
    working folder. `play(script)` has the model that the executor's workers reach answer from `script`.
    """

    async def test_work_is_checked_alone_and_together(self, options: dict[str, Any]) -> None:
        check = "test -e made-by-setup && test ! -e bad && ! { test -e a && test -e z; }"
        async with Fleet(worker="shell", setup="touch made-by-setup", check=check, **options) as fleet:
            bad, slow = fleet.spawn("touch bad"), fleet.spawn("touch z", land=False)
            await slow.wait()
            good = await fleet.agent("touch a; echo said")
            after = await fleet.agent("cp a b")
            clash = await slow.land()
        assert (good.summary, good.merge, after.merge, clash.merge) == (
            "said",
            "merged",
            "merged",
            "rejected",
        )
        assert (reason := (await bad.wait()).reason) and reason.code == "check_failed"
        assert _git("diff", "--name-only", "HEAD", fleet.report()["branch"]).split() == ["a", "b"]

    async def test_a_base_that_fails_its_setup_is_refused(self, options: dict[str, Any]) -> None:
        with pytest.raises(Exception, match="no such package"):
            await Fleet(worker="shell", setup="echo no such package; false", **options).__aenter__()

    async def test_a_stopped_agent_keeps_its_files_and_stashes(self, options: dict[str, Any]) -> None:
        doing = _Doing("resting")
        async with Fleet(worker="shell", on_event=doing, **options) as fleet:
            handle = fleet.spawn("touch aside; git add .; git stash -q; touch half; echo resting; sleep 600")
            await doing.seen.wait()
            handle.stop()
            receipt = await handle.wait()
        assert (receipt.status, receipt.files) == ("stopped", ("half",))
        (notice,) = (text for text in fleet.report()["notices"] if "stash" in text)
        assert "aside" in _git("ls-tree", notice.split()[-1].rstrip("."))

    async def test_a_reader_changes_nothing_and_its_long_answer_arrives_whole(
        self, options: dict[str, Any]
    ) -> None:
        padding = f": {'x' * 300_000}\n"
        async with Fleet(worker="shell", read_only=True, **options) as fleet:
            receipt = await fleet.agent(f"{padding}touch new 2>/dev/null; seq 200000")
            assert (await fleet.read(str(receipt.output))).split() == [str(n + 1) for n in range(200_000)]
        assert (receipt.ok, receipt.commit, Path("new").exists()) == (True, None, False)

    async def test_an_agent_repairs_with_its_memory_and_is_reviewed(
        self, options: dict[str, Any], play: Play
    ) -> None:
        def script(request: Request) -> Reply:
            if "approved" in request.system:
                found = '{"approved": %s}' % str("mended" in "".join(request.results)).lower()  # noqa: UP031
                return found if request.step else Call("Glob", pattern="*")
            return "Done." if request.step else Shell("mv bad mended" if request.turn else "touch bad")

        play(script)
        async with Fleet(model=_MODEL, check="test ! -e bad", review="reviewer", **options) as fleet:
            receipt = await fleet.agent("Do it.")
        assert (receipt.merge, receipt.files, receipt.usage.tokens) == ("merged", ("mended",), 4 * 120)

    async def test_a_child_starts_from_its_parents_files_and_gives_its_own_back(
        self, options: dict[str, Any], play: Play
    ) -> None:
        steps: list[Reply] = [Shell("echo 1 > a"), Call("Agent", prompt="cp a b"), Shell("cp b c"), "Done."]
        play(lambda request: steps[request.turn] if request.prompt == "lead" else _obey(request))
        async with Fleet(model=_MODEL, jobs=1, **options) as fleet:
            receipt = await fleet.agent("lead")
        assert (receipt.merge, receipt.files) == ("merged", ("a", "b", "c"))

    async def test_fanfold_in_an_agents_shell_joins_the_run_and_meets_its_limits(
        self, options: dict[str, Any]
    ) -> None:
        nested = "fanfold run -t 'touch inner; fanfold run -t true 2> refused; true'"
        async with Fleet(worker="shell", max_depth=2, **options) as fleet:
            receipt = await fleet.agent(nested)
        assert receipt.files == ("inner", "refused") and _git("show", f"{receipt.commit}:refused")

    async def test_mail_reaches_an_agent_once(self, options: dict[str, Any], play: Play) -> None:
        def script(request: Request) -> Reply:
            heard = str(request.body["messages"]).count("plum")
            return f"Heard {heard}." if heard else Shell(f"sleep 0.2 # dozing {request.turn}")

        play(script)
        doing = _Doing("dozing")
        async with Fleet(model=_MODEL, on_event=doing, **options) as fleet:
            handle = fleet.spawn("Listen.")
            await doing.seen.wait()
            handle.send("plum")
        assert (await handle.wait()).summary == "Heard 1."

    async def test_no_call_starts_past_a_limit_and_a_resume_goes_on(
        self, options: dict[str, Any], play: Play
    ) -> None:
        play(lambda request: Shell(f"touch {request.turn}") if request.turn < 5 else "Done.")
        async with Fleet(model=_MODEL, max_tokens=300, **options) as fleet:
            paused = await fleet.agent("Count.")
        assert (paused.status, paused.usage.tokens) == ("paused", 360)
        async with Fleet(resume=fleet.report()["run"], max_tokens=9_000) as fleet:
            done = await fleet.agent("Count.")
        assert (done.files, done.usage.tokens) == (tuple("01234"), 6 * 120)
