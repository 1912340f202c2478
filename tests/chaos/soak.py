"""`apart python -m tests.chaos.soak SEED...` plays each seed, and lists those that fail."""

import json
import os
import shutil
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from fanfold.testing import ScriptedModel
from tests.chaos.coordinator import fanfold, kill
from tests.chaos.model import Script
from tests.chaos.plan import Plan, Round
from tests.chaos.promises import Promises, Stop, await_no_processes, others
from tests.chaos.world import World

_CALM_ROUNDS = 3
"""One finds the tokens spent. In the next a shell task may conflict, and only a resume repairs that."""


def play(plan, world, script):
    """Run, and resume until the run ends."""
    promises, report, max_tokens, seen = Promises(plan, world), None, plan.max_tokens, 0
    for number, round in enumerate([*plan.rounds, *[Round()] * _CALM_ROUNDS]):
        if max_tokens and number > len(plan.rounds):
            max_tokens = 1_000_000
        world.deal(round.fates)
        script.fault_rate = round.model_faults
        command = ["resume"] if report else ["run", str(world.tasks)]
        command += ["--max-tokens", str(max_tokens)] if max_tokens != plan.max_tokens else []
        world.note("round", "-", *command)
        code, _, said = fanfold(world, *command, "--json", blows=round.blows)
        with (world.folder / "said").open("a") as file:
            print(f"── {round}\n{said}── exit {code}", file=file)
        # Nothing is left to end a process that was born as its guardian was killed.
        while ("blow", "-", ["kill-all"]) in world.ledger()[seen:] and (left := others()):
            kill(left)
        await_no_processes()
        world.make_room()
        entries = world.ledger()[seen:]
        seen += len(entries)
        shown = json.loads(fanfold(world, "show", "--json")[1])
        if "error" in shown:
            begun = report or any(entry.what in ("start", "asked") for entry in entries)
            assert not begun and shown["error"]["code"] == "no_run", shown
            continue
        report = shown
        unfinished = [task for task in report["tasks"] if not (task["ok"] or task["name"] == "liar")]
        last = not unfinished and code in (0, 1) and not any(entry.what == "blow" for entry in entries)
        promises.hold(Stop(entries, said, report, max_tokens, last))
        if last:
            return
    raise AssertionError(f"the run never ends: {[(task['name'], task['reason']) for task in unfinished]}")


def survives(seed, tally):
    """A seed that fails leaves its folder, with a copy of the disks."""
    plan, world = Plan(seed), World(Path(tempfile.mkdtemp(prefix=f"soak-{seed}-")))
    script = Script(plan, world.note)
    with world.disks["repo"].mounted(), world.disks["state"].mounted():
        try:
            with ScriptedModel(script) as model, patch.dict(os.environ, HOME=world.env["HOME"]):
                world.env |= model.env
                world.build(plan)
                play(plan, world, script)
        except Exception as error:
            why = error if isinstance(error, AssertionError) else traceback.format_exc()
            print(f"seed {seed} fails, see {world.folder}: {why}", flush=True)
            kill(others())
            for name, disk in world.disks.items():
                with suppress(shutil.Error):
                    shutil.copytree(disk.path, world.folder / "copy" / name, symlinks=True)
            return False
        finally:
            tally.update(_met(world.ledger()))
    shutil.rmtree(world.folder)
    return True


def _met(entries):
    for what, _, words in entries:
        if what in ("blow", "fault") or (what == "end" and words[0].startswith("killed")):
            yield words[0]
        elif what in ("round", "clash"):
            yield what


def main(seeds):
    assert os.getppid() == 1, "This mounts disks and ends stray processes: run it under tests/chaos/apart."
    tally, failed, played = Counter(), [], 0
    for played, seed in enumerate(seeds, start=1):
        if not survives(seed, tally):
            failed.append(seed)
        if played % 25 == 0:
            print(f"{played} seeds so far, {len(failed)} failed", flush=True)
    print(", ".join(f"{count} {what}" for what, count in sorted(tally.items())))
    print(f"{played} seeds, {len(failed)} failed", *failed)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(map(int, sys.argv[1:])))
