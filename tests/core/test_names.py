import subprocess

from hypothesis import given
from hypothesis import strategies as st

from fanfold.core.names import Namer, ref_part, slug


@given(st.text(min_size=1, max_size=200))
def test_any_name_makes_a_valid_ref_that_is_not_private(name):
    part = ref_part(name)
    assert part != "_" and "/" not in part and len(part.encode()) < 250
    assert subprocess.run(["git", "check-ref-format", f"refs/x/{part}"]).returncode == 0


def test_slugs_keep_any_script():
    assert slug("Fix the LOGIN form, please: now", words=5) == "fix-the-login-form-please"
    assert slug("로그인 고치기!") == "로그인-고치기"


@given(st.lists(st.sampled_from(["a", "a-2", "a-3", "a-2-2", "b"])))
def test_names_never_repeat(wanted):
    assert len(set(map(Namer().unique, wanted))) == len(wanted)
