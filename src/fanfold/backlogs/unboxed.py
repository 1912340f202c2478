"""Items from Markdown or text with no open boxes. The parser only finds where they begin and end."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, html_block
from markdown_it.token import Token

from fanfold.backlogs.items import Item
from fanfold.backlogs.outline import Part, text_around, trimmed
from fanfold.core.names import Namer, slug
from fanfold.core.task import MAX_TASKS
from fanfold.formats.textfile import MAX_NESTING, TOO_DEEP, TOO_MANY, TextFile

_KEPT = {("heading_open", 0), ("fence", 0), ("html_block", 0), ("list_item_open", 1)}
_SECTION = re.compile(r"^ {0,3}##(?:[ \t\xa0]+|$)", re.MULTILINE)
_MARKER = re.compile(r"([ \t]*)((?:[-*+•]|\d+[.)])[ \t\xa0]*)")
_ITEM_INDENT = re.compile(r"^([ \t]*+)(?:[-*+•]|\d++[.)])\s", re.MULTILINE)
_TICKED = re.compile(r"\A(?:\[[xX]\]|[✅✔✓☑]\ufe0f?|DONE|x \d{4}-\d\d-\d\d)(?:\s+|$)|\A~~(?=.*~~\Z)")
# What word processors paste in place of a marker and its space.
_PASTED = re.compile(r"^([ \t]*+)(?:•[ \t\xa0]|([-*+]|\d++[.)]|##)\xa0)", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class _Span:
    """The task on lines `start` to `end`, counted from 0. Lines in no part are context."""

    start: int
    end: int
    prompt: str
    heading: str = ""


def read_unboxed(file: TextFile, asides: Sequence[Part]) -> tuple[list[Item], list[Part]]:
    """Its items, and those of the `asides` that are context for them all. The others are part of a task."""
    lines = file.text.split("\n")
    blocks = _blocks(file, lines)
    sections = {part.start: part for part in _sections(blocks, lines)}
    if sections.keys() - {part.line for part in asides}:
        asides = [part for part in asides if part.line in sections]
        apart = [line for part in asides for line in range(part.line, sections[part.line].end)]
    else:
        apart = sorted(line for part in asides for line in part.lines)
    shared = trimmed([lines[line] for line in apart])
    if apart:
        for line in apart:
            lines[line] = ""
        blocks = _blocks(file := replace(file, text="\n".join(lines)), lines)
    parts = list(_sections(blocks, lines)) or list(_items(blocks, lines)) or list(_lines(file, blocks, lines))
    ids, items = Namer(), []
    around = text_around(file, lines, [(part.start, part.end) for part in parts], shared)
    for part, context in zip(parts, around, strict=True):
        is_ticked = bool(_TICKED.match(part.heading or part.prompt))
        heading, prompt = _TICKED.sub("", part.heading), _TICKED.sub("", part.prompt)
        if prompt:
            name = slug(heading) if heading else slug(prompt, words=5)
            items.append(
                Item(
                    id=ids.unique(name),
                    name=name,
                    title=heading or prompt,
                    text=prompt,
                    line=part.start + 1,
                    state="finished" if is_ticked else "open",
                    context="\n\n".join(filter(None, [context, heading])),
                )
            )
    return items, [part for part in asides if part.parent and not part.parent.is_aside]


def _spans(blocks: list[Token], kind: str) -> list[tuple[int, int]]:
    return [(block.map[0], block.map[1]) for block in blocks if block.type == kind and block.map]


def _sections(blocks: list[Token], lines: list[str]) -> Iterator[_Span]:
    # Only `##` ends a section: a line that starts with one `#` may be a comment in a shell command.
    starts = [start for start, _ in _spans(blocks, "heading_open") if _SECTION.match(lines[start])]
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=False):
        heading = re.sub(r"[ \t]#++$", "", lines[start].strip()[2:]).strip()
        yield _Span(start, end, trimmed(lines[start + 1 : end]) or heading, heading)


def _items(blocks: list[Token], lines: list[str]) -> Iterator[_Span]:
    for start, end in _spans(blocks, "list_item_open"):
        marker = _MARKER.match(lines[start])
        assert marker
        indent = re.compile(rf"^(?:{marker[1][:200]})?(?: {{0,3}}\t| {{0,{max(len(marker[2]), 2)}}})")
        nested = [indent.sub("", line) for line in lines[start + 1 : end]]
        yield _Span(start, end, "\n".join([lines[start][marker.end() :], *nested]).strip())


def _lines(file: TextFile, blocks: list[Token], lines: list[str]) -> Iterator[_Span]:
    """A task for each line but titles and comments. A code fence belongs to the line above it."""
    fences = dict(_spans(blocks, "fence"))
    loose = dict(_spans(blocks, "html_block"))
    for start, end in _spans(blocks, "heading_open"):
        if end - start == 1 or (end - start == 2 and "=" in lines[end - 1]):
            loose[start] = end
    start = count = 0
    while start < len(lines):
        if start in loose or not trimmed([lines[start]]):
            start = loose.get(start, start + 1)
            continue
        if (count := count + 1) > MAX_TASKS:
            raise file.fault(start + 1, TOO_MANY)
        end = fences.get(start, start + 1)
        while end in fences or (end < len(lines) and not lines[end].strip()):
            end = fences.get(end, end + 1)
        yield _Span(start, end, "\n".join(lines[start:end]).strip())
        start = end


def _comment(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Parses no HTML but comments: the task "<script> tags must go" would swallow those below it."""
    opens = state.src.startswith("<!--", state.bMarks[start] + state.tShift[start])
    return opens and html_block(state, start, end, silent)


def _blocks(file: TextFile, lines: list[str]) -> list[Token]:
    # Without indented code, a list is a list however far it is indented.
    parser = MarkdownIt("commonmark", {"maxNesting": 4 * MAX_NESTING}).disable(["code", "reference"])
    parser.block.ruler.at("html_block", _comment, {"alt": ["paragraph", "blockquote"]})
    blocks = _Outline(file)
    # The parser takes a list that is indented as a whole for one item.
    margin = min((len(item[1]) for item in _ITEM_INDENT.finditer(file.text)), default=0)
    flush = (line[:margin].lstrip(" \t") + line[margin:] for line in lines)
    # Lines are cut short: their start decides their kind, and the parser rescans them at each nesting level.
    starts = "\n".join(line[:500] + "-->" * ("-->" in line[497:]) for line in flush)
    parser.block.parse(_PASTED.sub(lambda m: f"{m[1]}{m[2] or '-'} ", starts), parser, {}, blocks)
    # An unclosed fence or comment would swallow every task below it.
    for block in blocks[-1:]:
        start, end = block.map or (0, 0)
        closed = end - start > 1 and lines[end - 1].lstrip().startswith(block.markup)
        if block.type == "fence" and not closed:
            raise file.fault(start + 1, f"This code fence is never closed. End it with {block.markup}.")
        if block.type == "html_block" and "-->" not in block.content:
            raise file.fault(start + 1, "This comment is never closed. End it with -->.")
    return blocks


class _Outline(list[Token]):
    """Keeps the top-level blocks that the parser emits, and stops it at a limit."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._task_tag = "h2" if _SECTION.search(file.text) else "li"
        self._tasks = 0
        self._last: Token | None = None

    def append(self, token: Token) -> None:
        # The parser fills in a token's lines after it has appended it.
        line = self._last.map[0] + 1 if self._last and self._last.map else 1
        if self._tasks > MAX_TASKS:
            raise self._file.fault(line, TOO_MANY)
        if token.level > 2 * MAX_NESTING + 1:  # A list and its item are a level each.
            raise self._file.fault(line, TOO_DEEP)
        if token.nesting >= 0:
            self._last = token
        if (token.type, token.level) in _KEPT:
            self._tasks += token.tag == self._task_tag
            super().append(token)
