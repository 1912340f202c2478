import asyncio

import pytest

from fanfold.scheduling.admission import Admission


async def quiet():
    for _ in range(5):
        await asyncio.sleep(0)


def slot(admission, *lanes, told=None):
    return admission.slot(["run", *lanes], priority=0, depth=0, on_wait=([] if told is None else told).append)


@pytest.fixture
async def start():
    """Starts a coroutine, and lets it go as far as it can."""
    tasks = []

    async def start(coroutine):
        tasks.append(task := asyncio.create_task(coroutine))
        await quiet()
        return task

    yield start
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def visit(slot):
    async with slot:
        pass


async def stay(slot):
    async with slot:
        await asyncio.Event().wait()


async def release(slot, until):
    async with slot.released():
        await until.wait()


async def test_only_a_wait_for_more_than_the_run_is_explained(start):
    admission, plain, reviewer = Admission({"run": 1, "role:reviewer": 1}), [], []
    async with slot(admission, "role:reviewer"):
        await start(stay(slot(admission, told=plain)))
        await start(stay(slot(admission, "role:reviewer", told=reviewer)))
        admission.hold("no memory")
        admission.hold("no memory")
        admission.hold(None)
    assert plain == ["no memory", ""]
    assert reviewer == ["role reviewer is limited to 1", "no memory", "role reviewer is limited to 1", ""]


async def test_a_hold_admits_one_agent_and_returning_parents(start):
    admission = Admission({})
    admission.hold("no memory")
    async with slot(admission) as parent:
        async with parent.released():
            await start(stay(slot(admission)))
            second = await start(visit(slot(admission)))
        assert not second.done()
        admission.hold(None)
        await quiet()
        assert second.done()


async def test_admit_all_lets_new_agents_through_without_a_lane_but_not_parents(start):
    admission, over = Admission({"run": 1}), asyncio.Event()
    async with slot(admission) as parent:
        back = await start(release(parent, over))
        worker = await start(stay(slot(admission)))
        queued = await start(visit(slot(admission)))
        admission.admit_all()
        over.set()
        async with slot(admission) as late:
            await release(late, over)
            await quiet()
            assert (queued.done(), back.done()) == (True, False)
            worker.cancel()
            await quiet()
            assert back.done()


async def test_of_overlapping_blocks_only_the_last_waits(start):
    admission, ends = Admission({"run": 1}), [asyncio.Event() for _ in range(3)]
    async with slot(admission) as parent:
        first, second = [await start(release(parent, end)) for end in ends[:2]]
        child = await start(stay(slot(admission)))
        ends[0].set()
        ends[1].set()
        await quiet()
        assert (first.done(), second.done()) == (True, False)
        third = await start(release(parent, ends[2]))
        assert second.done()
        ends[2].set()
        await quiet()
        assert not third.done()
        child.cancel()
        await quiet()
        assert third.done()


async def test_a_block_left_by_an_exception_asks_for_its_place_without_waiting(start):
    admission = Admission({"run": 1})
    async with slot(admission) as parent:
        with pytest.raises(OSError):
            async with parent.released():
                child = await start(stay(slot(admission)))
                raise OSError
        other = await start(visit(slot(admission)))
        child.cancel()
        await parent.reacquired()
        await quiet()
        assert not other.done()


async def test_a_place_granted_to_a_task_that_is_cancelled_before_it_wakes_passes_on(start):
    admission = Admission({"run": 1})
    async with slot(admission):
        second, third = await start(stay(slot(admission))), await start(visit(slot(admission)))
    second.cancel()
    await quiet()
    assert third.done()


async def test_a_block_that_outlives_its_slot_takes_nothing(start):
    admission, over = Admission({"run": 1}), asyncio.Event()
    async with slot(admission) as parent:
        block = await start(release(parent, over))
    over.set()
    await quiet()
    assert block.done()
    assert (await start(visit(slot(admission)))).done()
