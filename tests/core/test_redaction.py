from dataclasses import fields

from fanfold.core import events as ev
from fanfold.core.redaction import FREE_TEXT, redacted
from fanfold.core.values import Reason, Review, Word

# Ids, names, paths, commands, options and prompts. An agent or a resume needs them exactly as they were.
VERBATIM = """binary edited_tests removed_tests
about after agent arbiter base branch by carried check code commit conflicts duty files folder
head ignored kind member members merge model name nickname node onto owner parent phase prompt provider result
risk role run sender settings sha256 source start status tag task tasks team tool turn worker
feedback opening account reminder mends failing agents moved resolved how digest keys"""


def hide(text):
    return text.replace("hunter2", "[redacted]")


def test_every_field_that_can_hold_text_is_redacted_or_known_to_be_verbatim():
    kinds = [kind for kind in vars(ev).values() if isinstance(kind, type) and issubclass(kind, ev.Event)]
    numbers = (int, float, float | None, int | None, bool, tuple[int, ...], ev.Usage)
    names = {field.name for kind in kinds for field in fields(kind) if field.type not in numbers}
    assert names - FREE_TEXT == set(VERBATIM.split()) and names >= FREE_TEXT


def test_text_is_redacted_in_every_shape():
    for event in (
        ev.Noticed("a hunter2"),
        ev.Ended("a", "failed", Reason("error", "hunter2")),
        ev.Answered("a", "", "", word=Word("cannot", "hunter2")),
        ev.Returned({"hunter2": ["hunter2", 1]}),
        ev.TurnEnded("t", "a", True, "", unread=("hunter2",)),
        ev.Reviewed("a", Review("r", "c", "s", False, ("hunter2",))),
    ):
        safe = redacted(event, hide)
        assert repr(safe) == repr(event).replace("hunter2", "[redacted]") != repr(event)


def test_a_number_that_is_a_secret_is_redacted():
    returned = redacted(
        ev.Returned({"pin": 1234, "count": 12}), lambda text: text.replace("1234", "[redacted]")
    )
    assert returned.value == {"pin": "[redacted]", "count": 12}


def test_what_a_shell_or_a_model_is_given_again_is_kept():
    for event in (
        ev.Landed("a", "c", check="test hunter2"),
        ev.Judged("a", "failed", feedback="`test hunter2` fails"),
        ev.TurnBegan("t", "a", "one", "work", "sort", "Sort by hunter2"),
    ):
        assert redacted(event, hide) is event
