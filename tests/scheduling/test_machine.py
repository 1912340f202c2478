import asyncio

import pytest

from fanfold.scheduling import machine
from fanfold.scheduling.admission import Admission
from fanfold.scheduling.machine import Memory, overload_reason, sample

MB, GB = 2**20, 2**30
ROOMY = Memory(4 * GB, 8 * GB)


@pytest.mark.parametrize(
    ("memories", "runnable", "cores", "expected"),
    [
        ([ROOMY], [24] * 5, 2, None),
        ([Memory(800 * MB, 8 * GB)], [1], 2, None),
        ([Memory(4 * GB, 256 * GB)], [1], 2, None),
        ([Memory(200 * MB, 8 * GB)], [1], 2, "the machine is short of memory"),
        ([ROOMY, Memory(20 * MB, GB)], [1], 2, "the machine is short of memory"),
        ([ROOMY], [60] * 5, 2, "the machine is overloaded"),
        ([ROOMY], [60] * 5, 16, None),
        ([ROOMY], [500], 2, None),
        ([ROOMY], [60] * 9 + [3], 2, None),
    ],
)
def test_only_real_and_lasting_overload_counts(memories, runnable, cores, expected):
    assert overload_reason(memories, runnable, cores) == expected


V2 = {
    "proc/self/cgroup": "0::/jobs/mine\n",
    "sys/fs/cgroup/jobs/mine/memory.max": "max\n",
    "sys/fs/cgroup/jobs/memory.max": "1000\n",
    "sys/fs/cgroup/jobs/memory.current": "990\n",
    "sys/fs/cgroup/jobs/memory.stat": "anon 690\ninactive_file 200\nactive_file 100\n",
}
V1_IN_A_CONTAINER = {
    "proc/self/cgroup": "5:cpu:/docker/abc\n4:memory:/docker/abc\n0::/\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "990\n",
    "sys/fs/cgroup/memory/memory.stat": "active_file 1\ntotal_inactive_file 200\ntotal_active_file 100\n",
}


@pytest.mark.parametrize("files", [V2, V1_IN_A_CONTAINER])
def test_a_cgroup_limit_is_read_and_cached_files_count_as_free(tmp_path, files):
    for name, text in {**files, "proc/loadavg": "9.00 8.00 7.00 3/129 3326\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (_, *limits), runnable = sample(tmp_path)
    assert (limits, runnable) == ([Memory(310, 1000)], 3)


def test_a_system_without_proc_still_gives_its_memory(tmp_path):
    (memory,), _ = sample(tmp_path)
    assert 0 < memory.available <= memory.total


async def test_the_watch_holds_agents_back_until_the_overload_is_gone(monkeypatch):
    memories, told = [Memory(0, GB)], asyncio.Queue()
    monkeypatch.setattr(machine, "sample", lambda: (memories, 1))
    monkeypatch.setattr(machine, "SECONDS_BETWEEN", 0.001)
    admission = Admission({"run": 1})
    first, second = (admission.slot(["run"], priority=0, depth=0, on_wait=told.put_nowait) for _ in range(2))
    async with asyncio.TaskGroup() as group, first:
        tasks = [group.create_task(machine.watch(admission)), group.create_task(second.__aenter__())]
        assert await told.get() == "the machine is short of memory"
        memories[0] = ROOMY
        assert await told.get() == ""
        for task in tasks:
            task.cancel()
