"""A hidden path stays hidden under its other names."""

from pathlib import Path

import pytest

from fanfold.core.protocols import Grants, IsolationOptions
from fanfold.isolation.process import ProcessPlace
from fanfold.isolation.sandbox.isolation import SandboxPlace
from fanfold.isolation.sandbox.policy import Access, Policy, resolve_policy
from tests.trees.test_case_insensitive import disk as disk


@pytest.mark.thorough
def test_letter_case_gets_past_no_rule(disk):
    for name in ("Me/.ssh/id", "Me/Shop/.env", "Me/Shop/code", "Me/Out/file"):
        (disk / name).parent.mkdir(parents=True, exist_ok=True)
        (disk / name).touch()
    grants = Grants(hidden=(disk / "me", disk / "Me/Shop/.env"))
    policy = resolve_policy(disk / "ME/shop", grants, IsolationOptions(allow_write=(disk / "me/OUT",)), ())
    assert policy.access(disk / "Me/Out/file") is policy.access(disk / "Me/Shop/code") is Access.WRITE
    names = ("ME/.SSH/id", "mE/.ssh/id", "Me/Shop/.ENV", "me/shop/.env", "me/SHOP/code")
    assert [name for name in names if policy.shows(disk / name)] == ["me/SHOP/code"]


def test_the_second_paths_that_macos_gives_a_file_are_not_read(tmp_path):
    place = SandboxPlace(ProcessPlace(tmp_path, tmp_path), Policy({Path("/Users"): Access.HIDDEN}), None, ())
    names = ("/System/Volumes/Data/Users/me/a", "/.vol/16777230/42", "/.nofollow/Users/me/a", "/System/a")
    assert [name for name in names if place.may_read(Path(name))] == ["/System/a"]
