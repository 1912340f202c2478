"""The runs that one server has started or resumed."""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from fanfold.core.cancellation import in_thread
from fanfold.core.errors import FanfoldError
from fanfold.mcp.shared_limits import SHARED, Amounts, Claim, used_by
from fanfold.runs.background import OnPreflight
from fanfold.runs.client import RunClient
from fanfold.store.runs import RunFolder

_PREFLIGHT_SECONDS = 5
"""How long a call waits to hear of a refusal. A check of the base may take far longer than a host waits."""


@dataclass(slots=True)
class Launch:
    limits: Amounts
    folder: RunFolder | None = None
    before: Amounts = field(default_factory=dict)
    resumes: bool = False
    pending: bool = True
    """Its preflight has yet to end."""
    refusal: FanfoldError | None = None
    _held: Claim | None = None
    """As last seen: cleaning a run away gives nothing back."""

    def begin(self, detach: Callable[[OnPreflight], object]) -> None:
        def on_preflight(kind: str, text: str) -> None:
            if kind == "run":
                self.folder = RunFolder.of(text)

        def work() -> None:
            try:
                detach(on_preflight)
                self._held = Claim(self.limits, self.before, self.before)
            except FanfoldError as error:
                self.refusal = error
            except OSError as error:
                self.refusal = FanfoldError("system", str(error))
            finally:
                self.pending = False
            if self.limits:  # With none, the server shares nothing and asks for no claim.
                self._see_to_its_end()

        # No owner waits for it: the server must exit with its host, and the preflight goes on without both.
        threading.Thread(target=work, daemon=True).start()

    def _see_to_its_end(self) -> None:
        """Note what it used. Cleaned away unseen, it costs its whole share."""
        if self.folder:
            RunClient(self.folder).wait_for_exit(math.inf)
        with suppress(FanfoldError, OSError):
            self.claim()

    async def underway(self) -> RunFolder:
        deadline = time.monotonic() + _PREFLIGHT_SECONDS
        while self.pending and (time.monotonic() < deadline or not await in_thread(self.recorded)):
            await asyncio.sleep(0.02)
        if self.refusal:
            raise self.refusal
        assert self.folder
        return self.folder

    def claim(self) -> Claim:
        """Blocks."""
        if not (self.folder and self.recorded()):
            if self.pending or not self._held:
                return Claim(self.limits if self.pending else {}, {}, self.before)
            going = {} if self.refusal else self._held.limits
            share = {key: limit for key, limit in going.items() if key != "jobs"}
            return Claim({}, {**self._held.used, **share}, self.before)
        pending, state = self.pending, self.folder.read()
        limits = self.limits if pending else {}
        if not pending and state.status == "running":  # The user may have resumed it with others.
            limits = {key: state.opened.settings[key] for key in SHARED if key in state.opened.settings}
        self._held = Claim(limits, used_by(state), self.before)
        return self._held

    def recorded(self) -> bool:
        return bool(self.folder and (self.folder.path / "summary.json").exists())
