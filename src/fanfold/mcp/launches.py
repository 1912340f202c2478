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
from fanfold.runs.background.launch import OnPreflight
from fanfold.runs.client import RunClient
from fanfold.store.runs import RunFolder

_PREFLIGHT_SECONDS = 5
"""How long a call waits for the preflight's result. Checking the base may outlast a host's timeout."""


@dataclass(slots=True)
class Launch:
    limits: Amounts
    folder: RunFolder | None = None
    before: Amounts = field(default_factory=dict)
    resumes: bool = False
    pending: bool = True
    """Its preflight has yet to end."""
    refusal: FanfoldError | None = None
    _last_claim: Claim | None = None
    """The latest claim. It is kept so that cleaning a run does not refund what it used."""

    def begin(self, detach: Callable[[OnPreflight], object]) -> None:
        def on_preflight(kind: str, text: str) -> None:
            if kind == "run":
                self.folder = RunFolder.of(text)

        def work() -> None:
            try:
                detach(on_preflight)
                self._last_claim = Claim(self.limits, self.before, self.before)
            except FanfoldError as error:
                self.refusal = error
            except OSError as error:
                self.refusal = FanfoldError("system", str(error))
            finally:
                self.pending = False
            if self.limits:  # Without limits there is nothing to account for.
                self._record_final_usage()

        # A daemon: the server must exit with its host, and the preflight goes on without either.
        threading.Thread(target=work, daemon=True).start()

    def _record_final_usage(self) -> None:
        """Record the final usage. A run that is cleaned before that is charged its whole share."""
        if self.folder:
            RunClient(self.folder).wait_for_exit(math.inf)
        with suppress(FanfoldError, OSError):
            self.claim()

    async def await_preflight(self) -> RunFolder:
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
            if self.pending or not self._last_claim:
                return Claim(self.limits if self.pending else {}, {}, self.before)
            going = {} if self.refusal else self._last_claim.limits
            share = {key: limit for key, limit in going.items() if key != "jobs"}
            return Claim({}, {**self._last_claim.used, **share}, self.before)
        pending, state = self.pending, self.folder.read()
        limits = self.limits if pending else {}
        if not pending and state.status == "running":  # The user may have resumed it with others.
            limits = {key: state.opened.settings[key] for key in SHARED if key in state.opened.settings}
        self._last_claim = Claim(limits, used_by(state), self.before)
        return self._last_claim

    def recorded(self) -> bool:
        return bool(self.folder and (self.folder.path / "summary.json").exists())
