"""The supervisor of a background run: a small process that resumes the run if its coordinator dies.

While it holds its lock the run counts as live, so the gap before a resume is not mistaken for the end.
It also runs --notify at the end, since only it knows which coordinator was the last.
"""

import os
import signal
import time
from contextlib import ExitStack
from pathlib import Path

from fanfold.core.codes import Code
from fanfold.core.json_lines import Connection, error_in
from fanfold.core.text import one_line, plural
from fanfold.core.values import Json, Reason, RunStatus
from fanfold.runs.background.launch import connect_to_parent, release_stdin, spawn
from fanfold.runs.background.notification import notifying_afterwards
from fanfold.store.runs import RunFolder

_POLL_SECONDS = 0.05


class Supervisor:
    def __init__(self, caller: Connection, locks: ExitStack) -> None:
        self._caller: Connection | None = caller
        """None once the run has passed its first preflight."""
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
            folder.close("stopped", Reason(Code.GAVE_UP, why))

    def _stop_or_pause(self) -> str | None:
        if self._stopping:
            return "stop"
        return self._folder.halted() if self._folder else None

    def _back_off(self, seconds: float) -> bool:
        """Wait that long. Returns False if the user stops or pauses the run meanwhile."""
        deadline = time.monotonic() + seconds
        while not self._stop_or_pause() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return not self._stop_or_pause()

    def _run_coordinator(self, request: Json) -> str | None:
        """Run one coordinator until it exits. Returns what went wrong, or None after a clean exit."""
        process, connection = spawn("coordinator")
        release_stdin()
        ready, error, signalled = False, None, False
        with connection:
            connection.send(request)
            while (message := connection.receive(_POLL_SECONDS)) is not None:
                if not message and process.poll() is not None:
                    break
                ready |= "ready" in message
                error = error_in(message) or error
                self._stopping |= "stopping" in message
                self._relay(message)
                # After its preflight, the coordinator gets stop and pause through the control socket.
                if not signalled and (self._stopping or (not ready and self._stop_or_pause())):
                    signalled = True
                    process.terminate()
        code = process.wait()
        if error:
            return f"failed: {one_line(error.message, 300).rstrip('.')}"
        if code < 0:
            return f"was killed by signal {-code}"
        return f"exited with status {code}" if code else None

    def _relay(self, message: Json) -> None:
        if not self._caller:
            return
        self._stopping |= bool(self._caller.receive(0))
        if "ready" in message:
            self._folder = RunFolder(Path(message["ready"]))
            lock = self._locks.enter_context(ExitStack())
            lock.enter_context(self._folder.supervisor_lock())
            if command := message["notify"]:
                self._locks.enter_context(notifying_afterwards(self._folder, command, lock.close))
        if message:
            self._caller.send(message)
        if self._folder:
            self._caller.close()
            self._caller = None


def main() -> None:
    if os.fork():  # Daemonise: the caller may outlive this process, or kill its descendants as it exits.
        os._exit(0)
    with connect_to_parent() as caller, ExitStack() as locks:
        supervisor = Supervisor(caller, locks)
        signal.signal(signal.SIGTERM, supervisor.stop)
        if request := caller.receive():
            supervisor.supervise(request)


if __name__ == "__main__":
    main()
