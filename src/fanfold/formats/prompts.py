"""Prompts, which are Markdown files in a `prompts` folder beside the code that uses them."""

from collections.abc import Iterable
from pathlib import Path


class Prompts:
    """Reads the files once, so that rendering one does no I/O. Their fields are those of `str.format`."""

    def __init__(self, module_file: str) -> None:
        folder = Path(module_file).with_name("prompts")
        self._templates = {path.stem: path.read_text("utf-8").strip() for path in folder.iterdir()}

    def __call__(self, name: str, lines: Iterable[str] = (), /, **values: object) -> str:
        """`lines` fill the field `{lines}`, as a bulleted list."""
        return self._templates[name].format(lines="\n".join(f"- {line}" for line in lines), **values)
