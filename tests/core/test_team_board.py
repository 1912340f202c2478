from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from fanfold.core import events as ev
from fanfold.core.team_board import FAILURES, Board

MATES = ("a", "b", "c")


@given(
    st.lists(st.tuples(st.sets(st.integers(0, 9)), st.sampled_from([None, *MATES])), max_size=10),
    st.randoms(),
)
def test_a_task_has_one_holder_after_its_prerequisites_and_none_is_left_while_someone_could_take_it(
    tasks, chance
):
    board, done = Board(), Counter()
    board.apply(ev.Formed("t", MATES))
    for number, (after, owner) in enumerate(tasks):
        board.apply(ev.Listed("t", str(number), "", tuple(str(n) for n in after if n < number), owner))
    while True:
        for mate in MATES:
            if item := board.next_for(mate, MATES):
                assert all(done[name] for name in item.listed.after) and board.failures[mate] < FAILURES
                assert item.listed.task not in [turn.task for turn in board.open.values()]
                board.apply(ev.TurnBegan("t", str(len(board.turns)), mate, "work", item.listed.task, ""))
        if not board.open:
            break
        turn, ok = chance.choice(list(board.open.values())), chance.random() < 0.6
        done[turn.task] += ok
        board.apply(ev.TurnEnded("t", turn.turn, ok, ""))
    assert set(done.values()) <= {0, 1} and len(board.turns) <= FAILURES * len(tasks)
    assert all(map(board.is_retired, MATES)) or not any(map(board.ready, board.items.values()))


def test_a_task_that_has_failed_waits_behind_the_untried():
    board = Board()
    board.apply(ev.Formed("t", ("a",)))
    for name in ("bad", "good"):
        board.apply(ev.Listed("t", name, ""))
    board.apply(ev.TurnBegan("t", "1", "a", "work", board.next_for("a", ["a"]).listed.task, ""))
    board.apply(ev.TurnEnded("t", "1", False, ""))
    assert board.next_for("a", ["a"]).listed.task == "good"
