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
from fanfold.runs.background.launch import connect_to_parent, release_stdin, spawn
from fanfold.store.runs import RunFolder

_POLL_SECONDS = 0.05


class Supervisor:
    def __init__(self, caller: Connection, locks: ExitStack) -> None:
        self._caller: Connection | None = caller
        """Until the run has passed its first preflight."""
        self._locks = locks
        self._folder: RunFolder | None = None
        self._stopping = False

    def stop(self, *_: object) -> None:
        self._stopping = True

    def supervise(self, request: Json) -> None:
        backoff = request.pop("backoff")
        failure = self._run_coordinator(request)
        if not (folder := self._folder):
            return
        for number, seconds in enumerate(backoff, 1):
            if not (failure and self._back_off(seconds)):
                break
            notice = (
                f"The coordinator {failure}. The run was resumed unattended ({number} of {len(backoff)})."
            )
            failure = self._run_coordinator({"resume": folder.run, "unattended": notice})
        if command := self._stop_or_pause():
            status: RunStatus = "paused" if command == "pause" else "stopped"
            folder.close(status, Reason(status, f"{status} by the user"))
        elif failure:
            why = f"gave up after {plural(len(backoff), 'resume')}: the coordinator {failure}"
            folder.close("stopped", Reason("gave_up", why))

    def _stop_or_pause(self) -> str | None:
        if self._stopping:
            return "stop"
        return self._folder.halted() if self._folder else None

    def _back_off(self, seconds: float) -> bool:
        """Whether the run is still wanted after that long."""
        deadline = time.monotonic() + seconds
        while not self._stop_or_pause() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return not self._stop_or_pause()

    def _run_coordinator(self, request: Json) -> str | None:
        """See one coordinator to its end. Returns what went wrong, if it did not end in good order."""
        process, connection = spawn("coordinator")
        release_stdin()
        ready, error_message, signalled = False, None, False
        with connection:
            connection.send(request)
            while (message := connection.receive(_POLL_SECONDS)) is not None:
                if not message and process.poll() is not None:
                    break
                ready |= "ready" in message
                error_message = message.get("message", error_message)
                self._stopping |= "stopping" in message
                self._relay(message)
                # Once it is ready, it takes orders itself.
                if not signalled and (self._stopping or (not ready and self._stop_or_pause())):
                    signalled = True
                    process.terminate()
        code = process.wait()
        if error_message:
            return f"failed: {one_line(error_message, 300).rstrip('.')}"
        if code < 0:
            return f"was killed by signal {-code}"
        return f"exited with status {code}" if code else None

    def _relay(self, message: Json) -> None:
        if not self._caller:
            return
        self._stopping |= bool(self._caller.receive(0))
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
        supervisor = Supervisor(caller, locks)
        signal.signal(signal.SIGTERM, supervisor.stop)
        if request := caller.receive():
            supervisor.supervise(request)


if __name__ == "__main__":
    main()
