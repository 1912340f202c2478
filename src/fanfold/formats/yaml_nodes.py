"""YAML as nodes, built from the parser's events so that limits apply before anything is expanded."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from fanfold.core.task import MAX_TASKS
from fanfold.formats.nodes import LONG_LIST, Node, twice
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
        return list(_Reader(file).documents())
    except yaml.MarkedYAMLError as error:
        # The parser notices an open quote, bracket or key only later; the fault is where that began.
        began = error.context_mark and not re.search("block (mapping|collection)", error.context or "")
        mark = error.context_mark if began else error.problem_mark
        if "nesting depth" in (error.problem or ""):  # libyaml reads ahead, and has a limit of its own.
            raise file.fault(mark.line + 1 if mark else 1, TOO_DEEP) from None
        cause = " ".join(filter(None, [error.problem, error.context]))
        advice = "Indent without tabs, close quotes, and quote text that has ': ' or starts with a symbol."
        raise file.syntax_fault(mark.line + 1 if mark else 1, f"Not valid YAML: {cause}. {advice}") from None


class _Reader:
    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._events: Iterator[Any] = yaml.parse(file.text, _LOADER)
        self._anchors: dict[str, Node] = {}
        self._repeated = 0
        self._values = 0

    def documents(self) -> Iterator[Node]:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and (node := self._node(event, 0)).value != "":
                yield node

    def _node(self, event: Any, depth: int, key_line: int = 0) -> Node:
        line = key_line or event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._file.fault(line, f"YAML reads *{event.anchor} as an unknown alias. {_QUOTE}")
            node = self._anchors[event.anchor]
            self._charge(node, depth, line)
            return Node(node.value, line, node.bare)
        if event.tag and not event.tag.startswith("tag:yaml.org,2002:"):
            raise self._file.fault(line, f"YAML reads {event.tag!r:.60} as a tag and drops it. {_QUOTE}")
        if isinstance(event, yaml.ScalarEvent):
            node = self._scalar(event, line)
        elif depth == MAX_NESTING:
            raise self._file.fault(line, TOO_DEEP)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node([self._node(entry, depth + 1) for entry in self._entries()], line)
        else:
            node = Node(self._mapping(depth + 1), line)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _scalar(self, event: Any, line: int) -> Node:
        if not event.style and (cut := _ISSUE_NUMBER.match(self._file.text, event.end_mark.index)):
            raise self._file.fault(line, f"YAML reads {cut[1]} as the start of a comment. {_QUOTE}")
        return Node(event.value, line, bare=not event.style and not event.tag)

    def _entries(self) -> Iterator[Any]:
        for count, event in enumerate(self._events):
            if isinstance(event, yaml.CollectionEndEvent):
                return
            self._values += 1
            if count == MAX_TASKS or self._values > MAX_VALUES:
                raise self._file.fault(
                    event.start_mark.line + 1, LONG_LIST if count == MAX_TASKS else TOO_FULL
                )
            yield event

    def _mapping(self, depth: int) -> dict[str, Node]:
        mapping: dict[str, Node] = {}
        for event in self._entries():
            key = self._node(event, depth)
            if not isinstance(key.value, str):
                raise self._file.fault(key.line, f"YAML reads these brackets as a key. {_QUOTE}")
            if key.value in mapping:
                raise self._file.fault(key.line, twice(key.value, mapping[key.value]))
            mapping[key.value] = self._node(next(self._events), depth, key.line)
        if merged := mapping.pop("<<", None):
            for source in merged.value if isinstance(merged.value, list) else [merged]:
                if not isinstance(source.value, dict):
                    raise self._file.fault(merged.line, "'<<' merges mappings only. Give it an alias of one.")
                for name, node in source.value.items():
                    mapping.setdefault(name, node)
        return mapping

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
