"""Progress on stderr: a live picture on a terminal, plain lines anywhere else."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from rich.console import Group
from rich.live import Live
from rich.text import Text

from fanfold.cli.view.frame import frame
from fanfold.cli.view.rows import Terminal, mark, state_text
from fanfold.cli.view.units import clock, spend
from fanfold.core import events as ev
from fanfold.core.cancellation import in_thread
from fanfold.core.state import RunState
from fanfold.core.text import inert, one_line

_FRAME_SECONDS = 0.125
_AGENTS_A_SECOND = 8_000
"""A frame looks at every agent, so a large run draws fewer."""


class Progress:
    """Once the run is open it writes from a thread, so that a slow terminal or pipe holds up no agent."""

    def __init__(self, state: Callable[[], RunState]) -> None:
        self._state = state
        self._console = Terminal(stderr=True)
        self._live = None
        if self._console.is_interactive:
            self._live = Live(
                console=self._console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
        self._lines: list[Text] = []
        self._retry_reasons: set[str] = set()
        self._opened = False
        self._hint = "Ctrl-C stops the agents and keeps their work."

    def note(self, event: ev.Event) -> None:
        match event:
            case ev.Announced():
                self._lines.append(Text(f"  {inert(event.text)}", style="dim"))
            case ev.Noticed():
                self._lines.append(Text(f"  ! {one_line(event.text, 600)}", style="yellow"))
            case ev.Phased():
                self._lines.append(Text(f"  ── {event.title} ──", style="bold"))
            case ev.RunOpened():
                self._opened = True
                self._lines.append(Text(f"  run {event.run}", style="bold"))
            case ev.AttemptStarted() | ev.Ended() if not self._live:
                self._lines.append(Text(self._plain(event)))
            case ev.Progressed(phase="retrying", detail=why) | ev.CallRetried(description=why):
                # Unless it is mentioned, a provider that is down looks like a hang.
                if not self._live and why not in self._retry_reasons:
                    self._retry_reasons.add(why)
                    self._lines.append(Text(self._line(event.agent, event.at, "!", why)))
        if not self._opened:  # Print the billing terms at once: a kill may come before the next frame.
            lines, self._lines = self._lines, []
            self._draw(lines, [])

    def entered(self, fleet: object) -> None:
        """Nothing to do: the preflight was shown through its events."""

    def stopping(self) -> None:
        self._hint = "Stopping the agents and keeping their work…"
        if not self._live:
            self._lines.append(Text(f"  {self._hint}"))

    async def show_until(self, work: asyncio.Task[None]) -> None:
        while not work.done():
            agents = len(self._state().agents) if self._live and self._opened else 0
            await asyncio.wait([work], timeout=max(_FRAME_SECONDS, agents / _AGENTS_A_SECOND))
            lines, self._lines = self._lines, []
            drawn = self._live and self._opened and not work.done()
            picture = frame(self._state(), time.time(), self._console.height, self._hint) if drawn else []
            if lines or self._live:
                await in_thread(self._draw, lines, picture)
        await in_thread(self._draw, self._lines, None)

    def _draw(self, lines: list[Text], picture: list[Text] | None) -> None:
        with suppress(OSError):  # The terminal has gone.
            if lines:
                self._console.print(Text("\n").join(lines), soft_wrap=not self._live)
            if self._live and picture is None:
                self._live.stop()
            elif self._live and picture:
                self._live.start()
                self._live.update(Group(*picture), refresh=True)

    def _plain(self, event: ev.AttemptStarted | ev.Ended) -> str:
        if isinstance(event, ev.AttemptStarted):
            again = "repairing" if event.feedback else "started again"
            return self._line(event.agent, event.at, ">", "started" if event.number == 1 else again)
        agent = self._state().history[event.agent]
        cost = spend(agent.subtree.usage)
        text = state_text(agent, event.at, self._state().pausing) + (f" ({cost})" if cost else "")
        return self._line(event.agent, event.at, mark(agent, event.at)[0], text)

    def _line(self, agent: str, at: float, symbol: str, text: str) -> str:
        state = self._state()
        name = one_line(state.history[agent].name)
        return f"  {clock(at - state.opened.at)} {symbol} {name}  {one_line(text, 300)}"
