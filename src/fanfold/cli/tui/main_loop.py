"""The loop of `attach`. It only reads the run and sends it orders, so closing it changes nothing."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from rich.console import Group
from rich.live import Live

from fanfold.cli.output import say
from fanfold.cli.tui.keyboard import keyboard
from fanfold.cli.tui.screen import Screen
from fanfold.cli.tui.tmux_panes import Panes
from fanfold.cli.view.rows import Terminal
from fanfold.cli.view.summary import print_summary
from fanfold.core.errors import FanfoldError
from fanfold.store.monitor import RunMonitor
from fanfold.store.runs import RunFolder

_FRAME_SECONDS = 0.125


def attach(folder: RunFolder, *, with_panes: bool) -> None:
    watch, console, orders = RunMonitor(folder), Terminal(stderr=False), list[threading.Thread]()

    def carry_out(act: Callable[[], str]) -> None:
        def work() -> None:
            try:
                screen.said = act()
            except (FanfoldError, OSError) as error:
                screen.said = str(error)

        screen.said = "Asking the run…"
        # A resume may take minutes over its preflight, which goes on even if the view is closed.
        orders.append(threading.Thread(target=work, daemon=True))
        orders[-1].start()

    screen = Screen(watch, carry_out)
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt, EOFError), ExitStack() as stack:
        panes = stack.enter_context(Panes(folder)) if with_panes else None
        keys = stack.enter_context(keyboard())
        live = stack.enter_context(Live(console=console, screen=True, auto_refresh=False))
        drawn = None
        while not screen.closed:
            watch.refresh()
            if panes:
                panes.follow(watch.state)
            console.size = os.get_terminal_size()  # Not $LINES, which no split or resize changes.
            picture = (screen.draw(time.time(), *console.size), console.size)
            if picture != drawn:
                live.update(Group(*picture[0]), refresh=True)
            drawn = picture
            for key in keys.read(_FRAME_SECONDS):
                screen.press(key)
        for order in orders:
            order.join(2)
    watch.refresh()
    if watch.going:
        say(f"Run {folder.run} goes on. To look in again: fanfold attach {folder.run}")
    else:
        print_summary(watch.state, closing=True, missed=True)
