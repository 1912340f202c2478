"""isolation: start time and memory of each level, and of a forked callable beside a cold interpreter."""

import asyncio
import ctypes
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterable
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import psutil

from fanfold.core.errors import UsageError
from fanfold.core.protocols import Assignment, IsolationOptions, Needs
from fanfold.isolation.guardian import PR_SET_CHILD_SUBREAPER
from fanfold.testing.worker_conformance import RecordingLink
from fanfold.workers.function.worker import CallableWorker
from tests import images

AT_ONCE = 8
ROUNDS = 15
IMPORTS = {"asyncio": "import asyncio", "pydantic": "import asyncio\nfrom pydantic import BaseModel"}
WORKER = """
import time

async def work(job):
    began = time.monotonic()
    if job.prompt:
        job.log("holding")
        await asyncio.sleep(300)
    return began
"""
COLD = """
import asyncio, sys, types, {0}
job = types.SimpleNamespace(prompt=sys.argv[1], log=print)
print(asyncio.run({0}.work(job)))
"""


def main(scratch: Path) -> None:
    # Podman's processes leave their parent. This way they are still found, and counted.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    asyncio.run(_all(scratch))


async def _all(scratch: Path) -> None:
    (root := scratch / "tree").mkdir()
    print("A place and its first command:")
    for level in ("task", "thread", "process", "sandbox", "container", "vm"):
        if (options := _options(level, scratch)) is None:
            print(f"  {level:10} skipped: it needs its program, and scripts/build-test-images")
            continue
        try:
            await _commands(level, options, root)
        except UsageError as error:
            print(f"  {level:10} skipped: {error}")
    sys.path.insert(0, str(scratch))
    for name, imports in IMPORTS.items():
        (scratch / f"with_{name}.py").write_text(imports + WORKER)
        print(f"A callable whose module imports {name}:")
        for level in ("task", "thread", "process"):
            await _calls(level, f"with_{name}", root)
        _cold(f"with_{name}", scratch)


def _options(level: str, scratch: Path) -> IsolationOptions | None:
    program = {"container": "podman", "vm": "qemu-system-x86_64"}.get(level)
    if not program:
        return IsolationOptions()
    if not (shutil.which(program) and (images.IMAGES / "built").exists()):
        return None
    if level == "vm":
        return IsolationOptions(image=str(images.IMAGES / "initramfs"), kernel=str(images.IMAGES / "kernel"))
    (folder := scratch / "podman").mkdir()
    with_podman = images.container_options.__wrapped__  # The fixture, outside pytest.
    patch = SimpleNamespace(setenv=os.environ.__setitem__)
    return IsolationOptions(**with_podman(patch, SimpleNamespace(mktemp=lambda _: folder)))


def _isolation(level: str, options: IsolationOptions = IsolationOptions()):
    return entry_points(group="fanfold.isolations")[level].load()(options)


async def _commands(level: str, options: IsolationOptions, root: Path) -> None:
    isolation = _isolation(level, options)
    await isolation.prepare(Needs())
    firsts, laters = [], []
    for _ in range(3 if options.image else ROUNDS):
        began = time.monotonic()
        async with isolation.open(root, root) as place:
            for times in (firsts, laters):
                assert await place.run(["true"], stdout=sys.stderr.buffer.write) == 0
                times.append(time.monotonic() - began)
                began = time.monotonic()
    before = _descendants()
    async with isolation.open(root, root) as place:

        def hold(ready: Callable[[], None]) -> Awaitable[int]:
            return place.run(["sh", "-c", "echo; exec sleep 300"], stdout=lambda _: ready())

        memory = await _while_holding(hold, 1, before)
    print(f"  {level:10} {_ms(firsts)}  {memory}  the next command {_ms(laters)}", flush=True)


async def _calls(level: str, module: str, root: Path) -> None:
    isolation, worker = _isolation(level), CallableWorker(import_module(module).work)

    async def call(prompt: str, link: RecordingLink) -> float:
        began = time.monotonic()
        async with isolation.open(root, root) as place:
            return (await worker.run(Assignment(prompt=prompt, place=place), link)).value - began

    def hold(ready: Callable[[], None]) -> Awaitable[float]:
        link = RecordingLink()
        link.log = lambda _: ready()
        return call("hold", link)

    before = _descendants()
    first, *times = [await call("", RecordingLink()) for _ in range(1 + ROUNDS)]
    if level != "process":
        print(f"  {level:10} {_ms(times)}")
        return
    memory = await _while_holding(hold, AT_ONCE, _descendants())
    print(f"  {level:10} {_ms(times)}  {memory}")
    print(f"  {'its server':10} {_ms([first])}  {_memory(_descendants() - before, 1)}  once for a run")
    await isolation.aclose()


def _cold(module: str, scratch: Path) -> None:
    argv, times = [sys.executable, "-u", "-c", COLD.format(module)], []
    for _ in range(ROUNDS):
        began = time.monotonic()
        times.append(float(subprocess.check_output([*argv, ""], cwd=scratch)) - began)
    held = [psutil.Popen([*argv, "hold"], cwd=scratch, stdout=subprocess.PIPE) for _ in range(AT_ONCE)]
    for process in held:
        process.stdout.readline()
    print(f"  {'cold':10} {_ms(times)}  {_memory(held, AT_ONCE)}", flush=True)
    for process in held:
        process.kill()
        process.communicate()


async def _while_holding(hold: Callable[..., Awaitable[object]], count: int, before: set) -> str:
    ready = asyncio.Semaphore(0)
    holding = [asyncio.ensure_future(hold(ready.release)) for _ in range(count)]
    async with asyncio.timeout(120):
        for _ in holding:
            await ready.acquire()
    memory = _memory(_descendants() - before, count)
    for each in holding:
        each.cancel()
    await asyncio.wait(holding)
    return memory


def _descendants() -> set[psutil.Process]:
    everyone = psutil.Process().children(recursive=True)
    return {process for process in everyone if process.status() != psutil.STATUS_ZOMBIE}


def _memory(processes: Iterable[psutil.Process], count: int) -> str:
    sizes = [process.memory_full_info() for process in processes]
    uss, pss = (sum(getattr(size, kind) for size in sizes) / count / 1e6 for kind in ("uss", "pss"))
    return f"USS {uss:5.1f} MB  PSS {pss:5.1f} MB"


def _ms(seconds: list[float]) -> str:
    return f"{median(seconds) * 1000:8.1f} ms"
