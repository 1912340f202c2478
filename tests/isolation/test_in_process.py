import pytest

from fanfold.core.errors import UsageError
from fanfold.core.protocols import IsolationOptions, Needs
from fanfold.isolation.in_process import TaskIsolation, ThreadIsolation
from fanfold.testing.isolation_conformance import IsolationConformance


@pytest.fixture(params=[TaskIsolation, ThreadIsolation])
def build(request):
    return request.param


class TestInCoordinator(IsolationConformance):
    pass


async def test_it_says_that_nothing_is_protected(build):
    assert "nothing is protected" in (await build().prepare(Needs())).description


@pytest.mark.parametrize("limit", ["memory", "cpus", "cpu_time"])
async def test_a_limit_that_it_cannot_enforce_is_refused(build, limit):
    with pytest.raises(UsageError, match=f"cannot enforce --{limit.replace('_', '-')}"):
        await build(IsolationOptions(**{limit: 1})).prepare(Needs())
