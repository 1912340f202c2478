import errno
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest

from fanfold.trees import disk


@pytest.fixture
def source(tmp_path):
    """A folder that seems to be on another file system than its target."""
    (folder := tmp_path / "source/inner").mkdir(parents=True)
    (folder / "file").write_text("text")
    (folder / "link").symlink_to("..")
    with patch.object(Path, "rename", side_effect=OSError(errno.EXDEV, "")):
        yield folder.parent


def test_a_move_to_another_file_system_keeps_files_and_links(source, tmp_path):
    disk.move(source, target := tmp_path / "target")
    assert (target / "inner/file").read_text() == "text" and (target / "inner/link").readlink() == Path("..")
    assert not source.exists()


def test_a_move_onto_a_full_disk_keeps_the_errno_and_the_source(source, tmp_path):
    with (
        patch.object(shutil, "copy2", side_effect=OSError(errno.ENOSPC, "")),
        pytest.raises(OSError) as raised,
    ):
        disk.move(source, tmp_path / "target")
    assert raised.value.errno == errno.ENOSPC and (source / "inner/file").exists()
