"""The script of every native agent, and the faults of its provider."""

import json
import re
from collections import Counter
from random import Random

from fanfold.testing import Call, Refuse, Shell, Tear


def answer_of(name):
    """Too long for a receipt."""
    return f"All checks pass.{'.':>6000} end of {name}"


def command_of(name):
    return f'name={name}; . "$MARKS/work.sh"'


class Script:
    def __init__(self, plan, note):
        self._plan = plan
        self._note = note
        self._calls = Counter()
        self.fault_rate = 0

    def __call__(self, request):
        name = re.search(r"Do job (\w+)\.", request.prompt)[1]
        job, body = self._plan.jobs[name], json.dumps(request.body)
        self._note("asked", name, request.turn)
        if job.child and re.search(f"(transcript|end) of {job.child.name}", body):
            self._note("overheard", name)
        if job.child and "Its change is now in your files" in body:
            self._note("collected", job.child.name)
        # Each agent has dice of its own, so its faults do not depend on who else calls meanwhile.
        self._calls[name] += 1
        dice = Random(f"{self._plan.seed} {name} {self._calls[name]}")
        reply = _next_move(job, "\n".join(request.results), request.turn)
        if dice.random() < self.fault_rate:
            faults = {
                "429": Refuse(429, retry_after=dice.choice([None, 0.01])),
                "500": Refuse(dice.choice([500, 503, 529])),
                "torn": ["Let me see.", reply, Tear()],
                "malformed": _malformed(dice),
            }
            fault = dice.choice(list(faults))
            self._note("fault", name, fault)
            if fault != "malformed":
                return faults[fault]
            reply = faults[fault]
        self._note("paid", name)
        return reply


def _next_move(job, results, turn):
    if "worked:" in results:
        return answer_of(job.name)
    if job.child and (not turn or f"lacks {job.child.name}" in results):
        name, worker = job.child.name, job.child.worker
        keys = {"worker": worker} if worker != "native" else {}
        return Call(
            "Agent", description=name, prompt=f"Do job {name}.", run_in_background=job.background, **keys
        )
    if "works in the background" in results:
        return Call("Wait")
    return Shell(command_of(job.name))


def _malformed(dice):
    no_object = Call("Bash")
    no_object.arguments = dice.choice([["true"], "true", None, 7])
    return dice.choice(
        [
            no_object,
            Call("Bsah", command="true"),
            Call("Bash"),
            Call("Bash", command={"run": ["true"]}),
            Call("Bash", command="echo \0\ud800"),
            Call("Read", file_path="\0"),
            Call("Agent", prompt=None),
            Call("Wait", agents=["nobody"], timeout=-1),
        ]
    )
