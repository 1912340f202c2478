"""A Python function as a worker."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from fanfold.core.codes import Code
from fanfold.core.errors import UsageError
from fanfold.core.protocols import Assignment, CallingPlace, Link, Outcome, Terms
from fanfold.core.role import Enforcement, Role
from fanfold.core.values import Json, Reason, Usage
from fanfold.workers.function.inspection import name_of
from fanfold.workers.function.job import Function, perform
from fanfold.workers.program import PROGRAM_ENFORCEMENT, Stream, exit_reason, show_output


@dataclass
class _Receiver:
    link: Link
    usage: Usage = field(default_factory=Usage)
    outcome: Outcome | None = None

    def receive(self, message: Json) -> None:
        self.link.alive()
        match message:
            case {"log": text}:
                show_output(self.link, text)
            case {"spent": amounts} if any(amounts):
                self.usage += Usage(*amounts)
                self.link.spent(self.usage)
                # This worker takes no permits, so a run that is out of budget stops it here.
                self.link.called("spent", repr(self.usage), "")
            case {"failure": [code, why]}:
                self.outcome = Outcome(failure=Reason(code, why))
            case {"result": text}:
                value = json.loads(text)
                self.outcome = Outcome(value or "" if isinstance(value, str | None) else text, value=value)


class CallableWorker:
    def __init__(self, function: Function) -> None:
        self._function = function

    async def prepare(self) -> Terms:
        return Terms(billing="whatever the function calls", converses=False, enforces_read_only=False)

    def enforcement(self, role: Role) -> Sequence[Enforcement]:
        return PROGRAM_ENFORCEMENT

    async def run(self, assignment: Assignment, link: Link) -> Outcome:
        place, name = assignment.place, name_of(self._function)
        if not isinstance(place, CallingPlace):
            raise UsageError("bad_worker", f"{name} needs the isolation task, thread or process.")
        receiver = _Receiver(link)
        output = Stream(partial(show_output, link))
        work = partial(perform, self._function, assignment.prompt, place.folder, assignment.follow_up)
        code = await place.call(work, hear=receiver.receive, output=output.write)
        if failure := exit_reason(name, code, output.text()):
            return Outcome(failure=failure)
        return receiver.outcome or Outcome(
            failure=Reason(Code.NO_RESULT, f"{name} exited without returning.")
        )

    async def aclose(self) -> None:
        """Nothing is kept between attempts."""
