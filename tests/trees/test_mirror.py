import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fanfold.trees import disk
from fanfold.trees.mirror import Mirror, originals, relocated

NAMES = st.sampled_from(["a", "b", "lib", "lib/a", "lib/deep", "lib/deep/a"])


def contents(folder):
    return {
        str(path.relative_to(folder)): str(path.readlink())
        if path.is_symlink()
        else path.is_dir() or path.read_text()
        for path in folder.rglob("*")
    }


def spoil(path, how):
    if how == "forge":
        if path.is_file() and not path.is_symlink():
            before = path.stat()
            while path.stat().st_ctime_ns == before.st_ctime_ns:  # The clock moves in steps.
                path.write_text("x" * before.st_size)
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    elif path.parent.is_dir() and path.parent.resolve() == path.parent:
        disk.remove(path)
        {"delete": lambda: None, "folder": path.mkdir, "link": lambda: path.symlink_to("/nowhere")}[how]()


@settings(max_examples=25)
@given(st.lists(st.tuples(NAMES, st.sampled_from(["forge", "delete", "folder", "link"])), max_size=4))
def test_copies_equal_their_originals_again_whatever_was_done_to_them(changes):
    with tempfile.TemporaryDirectory() as folder:
        source, root = Path(folder, "source").resolve(), Path(folder, "root").resolve()
        (source / "lib/deep").mkdir(parents=True)
        for name in ("a", "lib/a", "lib/deep/a"):
            (source / name).write_text(name)
        wanted, record = originals(source, "install"), Path(folder, "record.json")
        Mirror(root, record).copy(wanted)
        for name, how in changes:
            spoil(root / "install" / name, how)
        mirror = Mirror(root, record)
        for stray in mirror.strays():
            disk.remove(root / stray)
        mirror.copy(wanted)
        assert contents(root / "install") == contents(source)


@pytest.mark.parametrize(
    "text, moved",
    [
        ("#!/code/shop/.venv/bin/python", "#!/tree/.venv/bin/python"),
        ("{'shop': '/code/shop/src'}", "{'shop': '/tree/src'}"),
        ("file:///code/shop", "file:///tree"),
        ("/code/shop:/code/shop/bin", "/tree:/tree/bin"),
        ("/code/shop-2 /code/shop.git /my/code/shop", "/code/shop-2 /code/shop.git /my/code/shop"),
    ],
)
def test_only_the_folder_itself_is_relocated(text, moved):
    assert relocated(text, "/code/shop", "/tree") == moved
