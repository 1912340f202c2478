"""Running work to its end despite cancellation, on the event loop or in a thread."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# These threads mostly wait for git. With the default pool size, a few checkouts would block all agents.
_THREADS = ThreadPoolExecutor(64, thread_name_prefix="fanfold")
_FEW_THREADS = ThreadPoolExecutor(4, thread_name_prefix="fanfold-files")


class _Uncancellable(asyncio.Future[object]):
    """A task that is cancelled while it awaits this goes on waiting, and is cancelled when it wakes."""

    def cancel(self, msg: object = None) -> bool:
        return False


async def finish(work: Awaitable[T]) -> T:
    """Await `work` to its end even if the caller is cancelled; the cancellation is raised afterwards.

    `asyncio.shield` alone would return at once and leave the work running with no owner.
    """
    future, done = asyncio.ensure_future(work), _Uncancellable()
    future.add_done_callback(done.set_result)
    try:
        await done
    except asyncio.CancelledError as cancelled:
        raise cancelled from (None if future.cancelled() else future.exception())
    return future.result()


async def in_thread(call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Run blocking `call` off the event loop, to its end."""
    return await _result(_THREADS.submit(call, *args, **kwargs))


async def briefly(call: Callable[[], T]) -> T:
    """As `in_thread`, for quick work on one file. A small pool: more threads would not make it faster."""
    return await _result(_FEW_THREADS.submit(call))


async def _result(future: Future[T]) -> T:
    loop, done = asyncio.get_running_loop(), _Uncancellable()
    future.add_done_callback(lambda _: loop.call_soon_threadsafe(done.set_result, None))
    try:
        await done
    except asyncio.CancelledError as cancelled:
        raise cancelled from future.exception()
    return future.result()
