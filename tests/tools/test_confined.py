"""The file tools run in the coordinator, and keep to what the agent's place may do."""

import json

import pytest

from fanfold.core.model import ToolCall
from fanfold.core.protocols import Assignment
from fanfold.isolation.process import ProcessIsolation
from fanfold.testing.worker_conformance import RecordingLink
from fanfold.tools.toolbox import BUILT_IN, Toolbox


class Hiding:
    """A place that, like a container, runs fanfold's own programs unconfined."""

    def __init__(self, place, hidden):
        self.root, self.folder, self._place, self._hidden = place.root, place.folder, place, hidden
        self.after_check = lambda: None

    async def run(self, argv, *, own, **given):
        assert own
        return await self._place.run(argv, **given)

    def may_read(self, path):
        self.after_check()
        return not path.is_relative_to(self._hidden)

    async def call(self, name, **arguments):
        return await Toolbox(BUILT_IN, Assignment(prompt="", place=self), RecordingLink()).call(
            ToolCall("id", name, json.dumps(arguments))
        )


@pytest.fixture
async def place(root, tmp_path):
    for folder, text in ((tmp_path / "hidden", "word secret"), (root / "sub", "word open")):
        folder.mkdir()
        (folder / "file").write_text(text)
    (root / "link").symlink_to(tmp_path / "hidden/file")
    async with ProcessIsolation().open(root, root) as plain:
        yield Hiding(plain, tmp_path / "hidden")


async def test_a_hidden_path_is_refused_by_any_name(place):
    for result in (
        await place.call("Read", file_path="link"),
        await place.call("Read", file_path="../hidden/file"),
        await place.call("Glob", pattern="*", path="../hidden"),
        await place.call("Grep", pattern="word", path="link"),
    ):
        assert "is hidden from agents" in result.text


async def test_a_search_leaves_out_what_is_hidden_however_much_that_is(place, tmp_path):
    (tmp_path / "hidden/file").write_text("word secret\n" * 500)
    assert (await place.call("Grep", pattern="word", path="..")).text == "../tree/sub/file:1:word open"
    assert (await place.call("Glob", pattern="../**/file")).text == "../tree/sub/file"


@pytest.mark.parametrize(
    ("tool", "swapped", "arguments"),
    [
        ("Read", "sub", {}),
        ("Read", "sub/file", {}),
        ("Write", "sub", {"content": "spoilt"}),
        ("Write", "sub/file", {"content": "spoilt"}),
        ("Edit", "sub", {"old_string": "word", "new_string": "spoilt"}),
    ],
)
async def test_a_symlink_swapped_in_after_the_check_is_not_followed(place, root, tool, swapped, arguments):
    hidden = root.parent / "hidden"

    def swap():
        (root / swapped).rename(root / "aside")
        (root / swapped).symlink_to(hidden if swapped == "sub" else hidden / "file")

    place.after_check = swap
    result = await place.call(tool, file_path="sub/file", **arguments)
    assert (root / swapped).is_symlink() and "secret" not in result.text
    assert {file.name: file.read_text() for file in hidden.iterdir()} == {"file": "word secret"}
