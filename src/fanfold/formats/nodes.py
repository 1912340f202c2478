"""A value from YAML or JSON that knows its line. Scalars stay text, as their type depends on the key."""

import json
import re
from dataclasses import dataclass
from typing import Any

from fanfold.core.task import MAX_TASKS

_LITERAL = re.compile(r"true|false|-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?(e[-+]?[0-9]{1,2})?", re.IGNORECASE)
LONG_LIST = f"A list has more than {MAX_TASKS:,} entries. Split it over several runs."


@dataclass(slots=True)  # Not frozen, which would triple the time to make one.
class Node:
    """The `line` of a value in a mapping is that of its key. A `bare` scalar had no quotes."""

    value: "str | list[Node] | dict[str, Node]"
    line: int
    bare: bool = False

    def plain(self) -> Any:
        """As strings, lists, dicts and None."""
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        return None if self.bare and self.value in ("", "~", "null") else self.value

    def typed(self) -> Any:
        """Like `plain`, but a bare scalar that JSON reads as a number or a truth value is one."""
        if isinstance(self.value, list):
            return [node.typed() for node in self.value]
        if isinstance(self.value, dict):
            return {key: node.typed() for key, node in self.value.items()}
        return (
            json.loads(self.value.lower()) if self.bare and _LITERAL.fullmatch(self.value) else self.plain()
        )

    def text(self) -> str:
        """A scalar as it was typed; a list or mapping as JSON on one line."""
        return self.value if isinstance(self.value, str) else self._json()

    def _json(self) -> str:
        if isinstance(self.value, list):
            return f"[{', '.join(node._json() for node in self.value)}]"
        if isinstance(self.value, dict):
            pairs = (f"{_quoted(key)}: {node._json()}" for key, node in self.value.items())
            return f"{{{', '.join(pairs)}}}"
        return self.value if self.bare else _quoted(self.value)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def duplicate_key(key: str, first: Node) -> str:
    return f"{key!r:.60} is given twice, first on line {first.line}. Keep one."
