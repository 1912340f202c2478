"""Holding new agents back while the machine is short of memory or overloaded."""

import asyncio
import os
import resource
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from fanfold.core.cancellation import in_thread
from fanfold.scheduling.admission import Admission

SECONDS_BETWEEN = 1.0
SAMPLES = 5  # Overload must last this many samples, since starting many agents at once is a spike.
SPARE_SHARE, ENOUGH_SPARE = 0.05, 2**30
RUNNABLE_A_CORE, FEWEST_RUNNABLE = 8, 32
# For cgroups v2 and v1: the mount, the limit, the usage, and how the counts in memory.stat begin.
CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


@dataclass(frozen=True)
class Memory:
    available: int
    total: int


def overload_reason(memories: list[Memory], runnable: list[float], cores: int) -> str | None:
    """Why no agent should start, from each limit on memory and the latest lengths of the run queue."""
    if any(memory.available < min(memory.total * SPARE_SHARE, ENOUGH_SPARE) for memory in memories):
        return "the machine is short of memory"
    if len(runnable) >= SAMPLES and min(runnable[-SAMPLES:]) > max(cores * RUNNABLE_A_CORE, FEWEST_RUNNABLE):
        return "the machine is overloaded"
    return None


async def watch(admission: Admission) -> None:
    """Runs until cancelled."""
    runnable: deque[float] = deque(maxlen=SAMPLES)
    while True:
        memories, queue = await in_thread(sample)
        runnable.append(queue)
        admission.hold(overload_reason(memories, list(runnable), os.cpu_count() or 1))
        await asyncio.sleep(SECONDS_BETWEEN)


def sample(root: Path = Path("/")) -> tuple[list[Memory], float]:
    memory = psutil.virtual_memory()
    return [Memory(memory.available, memory.total), *_cgroup_memories(root)], _runnable(root)


def _runnable(root: Path) -> float:
    with suppress(OSError):
        return int((root / "proc/loadavg").read_text().split()[3].partition("/")[0])
    # macOS has only averages, which lag by a minute. Idle processors show sooner that the load has gone.
    return psutil.getloadavg()[0] if psutil.cpu_percent(interval=0.1) > 90 else 0


def _cgroup_memories(root: Path) -> list[Memory]:
    """The limits of this process's cgroup and of those above it."""
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return []
    memories = []
    for _, controller, path in memberships:
        if controller not in CGROUPS:
            continue
        mount, limit, usage, prefix = CGROUPS[controller]
        own = Path(path.lstrip("/"))
        for folder in (root / mount / group for group in (own, *own.parents)):
            with suppress(OSError, ValueError, KeyError):  # No limit here: no file, or the word "max".
                total = int((folder / limit).read_text())
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                # Usage counts cached files, which fill any limit in time and are dropped on demand.
                cache = int(stat[f"{prefix}active_file"]) + int(stat[f"{prefix}inactive_file"])
                memories.append(Memory(total - int((folder / usage).read_text()) + cache, total))
    return memories


def allow_files_for(jobs: int) -> None:
    """Each agent at work holds pipes, locks and connections; the usual soft limit is 256 or 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 256 + 16 * jobs
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower ceiling than it reports.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
