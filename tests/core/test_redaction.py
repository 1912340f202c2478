from dataclasses import fields

from fanfold.core import events as ev
from fanfold.core.redaction import FREE_TEXT, redacted
from fanfold.core.values import Reason, Review

# Ids, names, paths, commands and options. A resume needs them exactly as they were.
VERBATIM = """about after agent arbiter base branch by carried check code commit conflicts duty files folder
head ignored kind member members merge model name nickname node onto owner parent phase prompt provider result
risk role run sender settings sha256 source start status tag task tasks team tool turn worker"""


def hide(text):
    return text.replace("hunter2", "[redacted]")


def test_every_field_that_can_hold_text_is_redacted_or_known_to_be_verbatim():
    kinds = [kind for kind in vars(ev).values() if isinstance(kind, type) and issubclass(kind, ev.Event)]
    numbers = (int, float, bool, tuple[int, ...], ev.Usage)
    names = {field.name for kind in kinds for field in fields(kind) if field.type not in numbers}
    assert names - FREE_TEXT == set(VERBATIM.split()) and names >= FREE_TEXT


def test_text_is_redacted_in_every_shape():
    for event in (
        ev.Noticed("a hunter2"),
        ev.Ended("a", "failed", Reason("error", "hunter2")),
        ev.Returned({"hunter2": ["hunter2", 1]}),
        ev.TurnEnded("t", "a", True, "", unread=("hunter2",)),
        ev.Reviewed("a", Review("r", "c", "s", False, ("hunter2",))),
    ):
        safe = redacted(event, hide)
        assert repr(safe) == repr(event).replace("hunter2", "[redacted]") != repr(event)


def test_a_command_that_a_resume_runs_again_is_kept():
    landed = ev.Landed("a", "c", check="test hunter2")
    assert redacted(landed, hide) is landed
