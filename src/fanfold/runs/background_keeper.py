"""The keeper of a detached run: a small process that resumes the coordinator if it dies.

While it holds its lock the run reads as going, so nobody takes the gap before a resume for the end.
"""

import os
import signal
import time
from contextlib import ExitStack
from pathlib import Path

from fanfold.core.json_lines import Connection
from fanfold.core.text import one_line, plural
from fanfold.core.values import Json, Reason, RunStatus
from fanfold.runs.background_channel import connect_to_parent, launch, release_stdin
from fanfold.store.runs import RunFolder

_POLL_SECONDS = 0.05


class Keeper:
    def __init__(self, caller: Connection, locks: ExitStack) -> None:
        self._caller: Connection | None = caller
        """Until the run has passed its first preflight."""
        self._locks = locks
        self._folder: RunFolder | None = None
        self._told_to_end = False

    def end(self, *_: object) -> None:
        self._told_to_end = True

    def keep(self, request: Json) -> None:
        backoff = request.pop("backoff")
        death = self._coordinate(request)
        if not (folder := self._folder):
            return
        for number, seconds in enumerate(backoff, 1):
            if not (death and self._rest(seconds)):
                break
            notice = f"The coordinator {death}. The run was resumed unattended ({number} of {len(backoff)})."
            death = self._coordinate({"resume": folder.run, "unattended": notice})
        if order := self._halt():
            status: RunStatus = "paused" if order == "pause" else "stopped"
            folder.close(status, Reason(status, f"{status} by the user"))
        elif death:
            why = f"gave up after {plural(len(backoff), 'resume')}: the coordinator {death}"
            folder.close("stopped", Reason("gave_up", why))

    def _halt(self) -> str | None:
        if self._told_to_end:
            return "stop"
        return self._folder.halted() if self._folder else None

    def _rest(self, seconds: float) -> bool:
        """Whether the run is still wanted after that long."""
        deadline = time.monotonic() + seconds
        while not self._halt() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return not self._halt()

    def _coordinate(self, request: Json) -> str | None:
        """See one coordinator to its end. Returns what went wrong, if it did not end in good order."""
        process, connection = launch("coordinator")
        release_stdin()
        ready, refusal, signalled = False, None, False
        with connection:
            connection.send(request)
            while (message := connection.receive(_POLL_SECONDS)) is not None:
                if not message and process.poll() is not None:
                    break
                ready |= "ready" in message
                refusal = message.get("message", refusal)
                self._told_to_end |= "stopping" in message
                self._relay(message)
                # Once it is ready, it takes orders itself.
                if not signalled and (self._told_to_end or (not ready and self._halt())):
                    signalled = True
                    process.terminate()
        code = process.wait()
        if refusal:
            return f"failed: {one_line(refusal, 300).rstrip('.')}"
        if code < 0:
            return f"was killed by signal {-code}"
        return f"exited with status {code}" if code else None

    def _relay(self, message: Json) -> None:
        if not self._caller:
            return
        self._told_to_end |= bool(self._caller.receive(0))
        if "ready" in message:
            self._folder = RunFolder(Path(message["ready"]))
            self._locks.enter_context(self._folder.supervisor_lock())
        if message:
            self._caller.send(message)
        if self._folder:
            self._caller.close()
            self._caller = None


def main() -> None:
    if os.fork():  # The caller may live long, or kill all its descendants as it exits.
        os._exit(0)
    with connect_to_parent() as caller, ExitStack() as locks:
        keeper = Keeper(caller, locks)
        signal.signal(signal.SIGTERM, keeper.end)
        if request := caller.receive():
            keeper.keep(request)


if __name__ == "__main__":
    main()
