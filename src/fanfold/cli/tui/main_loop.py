"""The main loop of `attach`. Closing the view does not affect the run."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from rich.console import Group
from rich.live import Live

from fanfold.cli.output import ring_bell, say
from fanfold.cli.tui.keyboard import keyboard
from fanfold.cli.tui.screen import Screen
from fanfold.cli.tui.tmux_panes import Panes
from fanfold.cli.view.rows import Terminal
from fanfold.cli.view.summary import print_summary
from fanfold.core.errors import FanfoldError
from fanfold.core.waiting_for_user import BlockedTasks
from fanfold.runs.client import NotGoing, RunClient
from fanfold.store.runs import RunFolder

_FRAME_SECONDS = 0.125


def attach(folder: RunFolder, *, with_panes: bool) -> None:
    client, console, threads = RunClient(folder), Terminal(stderr=False), list[threading.Thread]()

    def run_in_thread(act: Callable[[], str]) -> None:
        def work() -> None:
            try:
                screen.status_line = act()
            except NotGoing:
                screen.status_line = "The run is not going."
            except (FanfoldError, OSError) as error:
                screen.status_line = str(error)

        screen.status_line = "Asking the run…"
        # A daemon, because a resume's preflight may take minutes, and goes on if the view is closed.
        threads.append(threading.Thread(target=work, daemon=True))
        threads[-1].start()

    screen = Screen(client, run_in_thread)
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt, EOFError), ExitStack() as stack:
        panes = stack.enter_context(Panes(folder)) if with_panes else None
        keys = stack.enter_context(keyboard())
        live = stack.enter_context(Live(console=console, screen=True, auto_refresh=False))
        drawn, blocked = None, BlockedTasks()
        while not screen.closed:
            was_going = client.going
            client.refresh()
            if blocked.any_new(client.state) or (was_going and not client.going):
                ring_bell()
            if panes:
                panes.follow(client.state)
            console.size = os.get_terminal_size()  # Not $LINES, which no split or resize changes.
            picture = (screen.draw(time.time(), *console.size), console.size)
            if picture != drawn:
                live.update(Group(*picture[0]), refresh=True)
            drawn = picture
            for key in keys.read(_FRAME_SECONDS):
                screen.press(key)
        for thread in threads:
            thread.join(2)
    client.refresh()
    if client.going:
        say(f"Run {folder.run} goes on. To look in again: fanfold attach {folder.run}")
    else:
        print_summary(client.state, closing=True, missed=True)
