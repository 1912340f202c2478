import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanfold import Fleet, UsageError, reduce
from fanfold.core.text import size
from fanfold.flows.reduce import REQUEST_BYTES, distinct, groups, shortened
from fanfold.testing import Refuse
from tests.running import NATIVE


def collecting(request):
    return " ".join(re.findall(r"#\d+", request.prompt))


async def test_a_thousand_answers_of_two_kilobytes_all_count_and_no_request_is_too_large(repo, scripted):
    model = scripted(collecting)
    answers = [f"#{number} ".ljust(2_048, "x") for number in range(1_000)]
    async with Fleet(model=NATIVE):
        reduced = await reduce("List them", answers + [f" {answers[0]}\n"] * 500)
    assert reduced.ok and reduced.text.split() == [f"#{number}" for number in range(1_000)]
    assert max(size(request.prompt) for request in model.requests) <= REQUEST_BYTES
    assert (
        max(len(json.dumps(request.body)) for request in model.requests) < 64_000 and len(model.requests) < 50
    )


async def test_failed_inputs_and_those_of_a_failed_reducer_are_named(repo, scripted):
    model = scripted(lambda request: Refuse(400) if "#2" in request.prompt else collecting(request))
    async with Fleet(model=NATIVE, read_only=True) as fleet:
        broken = await fleet.agent("false", worker="shell", name="broken")
        reduced = await reduce("List", [f"#{n} {'x' * 2_000}" for n in (1, 2, 3)] + [broken], max_bytes=4_000)
    assert (reduced.text, reduced.failed) == ("#1 #3", ("broken", "input 2"))
    assert "broken, input 2" in model.requests[-1].prompt


async def test_a_model_that_only_repeats_still_ends_within_the_size_and_the_cut_is_told(repo, scripted):
    model = scripted(lambda request: request.prompt * 2)
    async with Fleet(model=NATIVE) as fleet:
        assert (await reduce("Sum", ["가" * 4_000, {"n": 1}], max_bytes=4_000)).ok
        with pytest.raises(UsageError, match="no room"):
            await reduce("x" * 3_000, ["a"], max_bytes=4_000)
    assert max(size(request.prompt) for request in model.requests) <= 4_000
    assert "was cut" in fleet.report()["notices"][-1]


@given(
    st.lists(st.tuples(st.text(), st.text(max_size=30), st.integers(1, 200)), max_size=12),
    st.integers(2_000, 5_000),
)
def test_groups_fit_their_room_lose_nothing_and_shrink(answers, room):
    parts = distinct((name, text * times) for name, text, times in answers)
    packed = groups(parts, room)
    assert all(size("".join(map(str, group))) <= room for group in packed)
    assert "".join(part.text for group in packed for part in group) == "".join(part.text for part in parts)
    combined = [type(part)(shortened(part.text, room), part.names, True) for part in parts]
    assert len(groups(combined, room)) <= (len(parts) + 1) // 2
