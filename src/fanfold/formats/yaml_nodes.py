"""YAML as nodes, composed by PyYAML."""

import re
from collections.abc import Iterator
from typing import Any

import yaml
from yaml.composer import Composer
from yaml.resolver import BaseResolver

from fanfold.core.task import MAX_TASKS
from fanfold.formats.nodes import LONG_LIST, Node, duplicate_key
from fanfold.formats.textfile import MAX_BYTES, MAX_NESTING, MAX_VALUES, TOO_DEEP, TOO_FULL, TextFile

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_QUOTE = "Put the text in quotes."
_ISSUE_NUMBER = re.compile(r"[ \t]+(#\d+)")


def read_yaml(file: TextFile) -> list[Node]:
    """Each document that is not empty."""
    if control := yaml.reader.Reader.NON_PRINTABLE.search(file.text):
        problem = f"YAML cannot hold the character {control[0]!r}. Remove it."
        raise file.fault(file.line_at(control.start()), problem)
    try:
        return [node for node in _Composer(file).documents() if node.value != ""]
    except yaml.MarkedYAMLError as error:
        # The parser notices an open quote, bracket or key only later; the fault is where that began.
        began = error.context_mark and not re.search("block (mapping|collection)", error.context or "")
        mark = error.context_mark if began else error.problem_mark
        if "nesting depth" in (error.problem or ""):  # libyaml reads ahead, and has a limit of its own.
            raise file.fault(mark.line + 1 if mark else 1, TOO_DEEP) from None
        cause = " ".join(filter(None, [error.problem, error.context]))
        advice = "Indent without tabs, close quotes, and quote text that has ': ' or starts with a symbol."
        raise file.syntax_fault(mark.line + 1 if mark else 1, f"Not valid YAML: {cause}. {advice}") from None


class _Composer(Composer, BaseResolver):
    """Checks each node against the limits as it is composed, and keeps only a `Node` of it.

    `yaml.compose` would read the whole file before any limit applies, and not say where an alias is.
    """

    anchors: dict[str, Any]

    def __init__(self, file: TextFile) -> None:
        Composer.__init__(self)
        BaseResolver.__init__(self)
        parser: Any = _LOADER(file.text)
        self.check_event = parser.check_event
        self.peek_event, self.get_event = parser.peek_event, parser.get_event
        self._file = file
        self._depth = self._values = self._repeated = 0

    def documents(self) -> Iterator[Any]:
        while self.check_node():
            yield self.get_node()

    def compose_node(self, parent: Any, index: Any) -> Any:
        """`index` is the key for a value in a mapping, the position in a list, or else None."""
        event = self.peek_event()
        if isinstance(index, Node):
            line = index.line
        else:
            line = event.start_mark.line + 1
            if parent:
                self._count(len(parent.value), line)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(self.get_event().anchor, line)
        if event.tag and not event.tag.startswith("tag:yaml.org,2002:"):
            raise self._file.fault(line, f"YAML reads {event.tag!r:.60} as a tag and drops it. {_QUOTE}")
        if isinstance(event, yaml.ScalarEvent):
            node = self._scalar(self.get_event(), line)
        elif self._depth == MAX_NESTING:
            raise self._file.fault(line, TOO_DEEP)
        else:
            self._depth += 1
            if isinstance(event, yaml.SequenceStartEvent):
                node = Node(self.compose_sequence_node(None).value, line)
            else:
                node = Node(self._mapping(self.compose_mapping_node(None).value), line)
            self._depth -= 1
        if event.anchor:  # Only now, so that a node cannot contain itself.
            self.anchors[event.anchor] = node
        return node

    def _count(self, siblings: int, line: int) -> None:
        self._values += 1
        if siblings == MAX_TASKS or self._values > MAX_VALUES:
            raise self._file.fault(line, LONG_LIST if siblings == MAX_TASKS else TOO_FULL)

    def _scalar(self, event: Any, line: int) -> Node:
        if not event.style and (cut := _ISSUE_NUMBER.match(self._file.text, event.end_mark.index)):
            raise self._file.fault(line, f"YAML reads {cut[1]} as the start of a comment. {_QUOTE}")
        return Node(event.value, line, bare=not event.style and not event.tag)

    def _mapping(self, pairs: list[tuple[Node, Node]]) -> dict[str, Node]:
        mapping: dict[str, Node] = {}
        for key, value in pairs:
            if not isinstance(key.value, str):
                raise self._file.fault(key.line, f"YAML reads these brackets as a key. {_QUOTE}")
            if key.value in mapping:
                raise self._file.fault(key.line, duplicate_key(key.value, mapping[key.value]))
            mapping[key.value] = value
        if merged := mapping.pop("<<", None):
            for source in merged.value if isinstance(merged.value, list) else [merged]:
                if not isinstance(source.value, dict):
                    raise self._file.fault(merged.line, "'<<' merges mappings only. Give it an alias of one.")
                for name, node in source.value.items():
                    mapping.setdefault(name, node)
        return mapping

    def _alias(self, anchor: str, line: int) -> Node:
        if not (node := self.anchors.get(anchor)):
            raise self._file.fault(line, f"YAML reads *{anchor} as an unknown alias. {_QUOTE}")
        self._charge(node, self._depth, line)
        return Node(node.value, line, node.bare)

    def _charge(self, node: Node, depth: int, line: int) -> None:
        """Count what an alias repeats against the limits, as if it were written out."""
        self._repeated += 32 + (len(node.value) if isinstance(node.value, str) else 0)
        if self._repeated > MAX_BYTES:
            raise self._file.fault(line, f"Aliases expand to more than {MAX_BYTES // 2**20} MiB. Use fewer.")
        if isinstance(node.value, str):
            return
        if depth == MAX_NESTING:
            raise self._file.fault(line, TOO_DEEP)
        for inner in node.value.values() if isinstance(node.value, dict) else node.value:
            self._charge(inner, depth + 1, line)
