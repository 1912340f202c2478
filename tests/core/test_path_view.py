from pathlib import Path

import pytest

from fanfold.core.path_view import View
from fanfold.core.protocols import Mount


@pytest.fixture
def view(tmp_path):
    """A tree at /shop, with an overlay of two layers at /shop/.venv and a read-only folder at /home/.tool."""
    for name in ("tree/src/a", "upper/new", "upper/both", "lower/both", "lower/old", "home/.profile"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    return View(
        [
            Mount(Path("/shop"), tmp_path / "tree"),
            Mount(Path("/shop/.venv"), tmp_path / "upper", lower=(tmp_path / "lower",)),
            Mount(Path("/home"), tmp_path / "home"),
            Mount(Path("/home/.tool"), Path("/home/.tool"), writable=False),
        ],
        [Path("/home")],
    )


@pytest.mark.parametrize(
    "seen, kept",
    [
        ("/shop/src/a", "tree/src/a"),
        ("/shop/.venv/../src/a", "tree/src/a"),
        ("/shop/.venv/old", "lower/old"),
        ("/shop/.venv/both", "upper/both"),
        ("/shop/.venv/missing", "upper/missing"),
    ],
)
def test_a_path_leads_to_the_topmost_layer_that_has_it(view, tmp_path, seen, kept):
    assert view.resolve(Path(seen)) == tmp_path / kept


def test_links_are_followed_as_a_command_would(view, tmp_path):
    (tmp_path / "lower/link").symlink_to("/shop/src")
    (tmp_path / "tree/loop").symlink_to("/shop/loop")
    assert view.resolve(Path("/shop/.venv/link/a")) == tmp_path / "tree/src/a"
    assert view.real(Path("/shop/.venv/link/a")) == view.real(tmp_path / "tree/src/a") == Path("/shop/src/a")
    with pytest.raises(ValueError, match="too many links"):
        view.resolve(Path("/shop/loop"))


def test_what_is_mounted_within_a_private_folder_is_not_private(view):
    paths = ["/home/notes", "/shop/.venv/old", "/home/.tool/settings", "/shop/src/a", "/etc/hosts"]
    assert [view.is_private(Path(path)) for path in paths] == [True, True, False, False, False]
