from fanfold.core.protocols import Grants, IsolationOptions
from fanfold.isolation.guest.mounts import mounts_for, shows


def test_sharing_the_home_folder_shows_neither_credentials_nor_other_trees(home):
    for name in (".ssh", "state/mine", "state/theirs"):
        (home / name).mkdir(parents=True)
    grants = Grants(hidden=(home / "state",))
    mounts = mounts_for(home / "state/mine", grants, IsolationOptions(allow_write=(home,)))
    names = ("notes", ".ssh/key", "state/mine/a", "state/theirs/a")
    assert [name for name in names if shows(mounts, home / name)] == ["notes", "state/mine/a"]
    assert [mount.access for mount in mounts] == ["write", "none", "none", "write"]
