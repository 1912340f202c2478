"""Tasks from Markdown or plain text. The parser only finds where they begin and end; the text is as typed."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, html_block
from markdown_it.token import Token

from fanfold.core.names import Namer, slug
from fanfold.core.task import MAX_TASKS
from fanfold.formats.textfile import MAX_CHARS, MAX_NESTING, TOO_DEEP, TOO_LONG, TOO_MANY, TextFile

MAX_LINES = 2_000_000

_KEPT = {("heading_open", 0), ("fence", 0), ("html_block", 0), ("list_item_open", 1)}
_SECTION = re.compile(r"^ {0,3}##(?:[ \t\xa0]+|$)", re.MULTILINE)
_MARKER = re.compile(r"([ \t]*)((?:[-*+•]|\d+[.)])[ \t\xa0]*)")
_ITEM_INDENT = re.compile(r"^([ \t]*+)(?:[-*+•]|\d++[.)])\s", re.MULTILINE)
_BOX = re.compile(r"\[([ xX])\](?:\s+|$)")
_RULE = re.compile(r"\s*([-=*_])(?> ?\1){2,}+\s*")
# What word processors paste in place of a marker and its space.
_PASTED = re.compile(r"^([ \t]*+)(?:•[ \t\xa0]|([-*+]|\d++[.)]|##)\xa0)", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class _Part:
    """The task on lines `start` to `end`, counted from 0. Lines in no part are context."""

    start: int
    end: int
    prompt: str
    heading: str = ""
    ticked: bool = False


def read_markdown(file: TextFile, finished: Container[str] = ()) -> Iterator[tuple[int, dict[str, str]]]:
    """The line and the keys of each task that is not ticked, or whose prompt is among `finished`."""
    if file.text.count("\n") > MAX_LINES:
        raise file.fault(MAX_LINES + 1, f"More than {MAX_LINES:,} lines. Split it into several files.")
    lines = file.text.split("\n")
    blocks = _blocks(file, lines)
    parts = list(_sections(blocks, lines)) or list(_items(blocks, lines)) or list(_lines(file, blocks, lines))
    parts = [replace(part, ticked=False) if part.prompt in finished else part for part in parts]
    if any(part.ticked for part in parts) and all(part.ticked or not part.prompt for part in parts):
        raise file.fault(parts[0].start + 1, "Every task is ticked. Untick one, or add one.")
    if not parts:
        return
    above, below = _text(lines[: parts[0].start]), _text(lines[parts[-1].end :])
    namer, lead, end, size = Namer(), "", parts[0].start, 0
    for part in parts:
        lead, end = _text(lines[end : part.start]) or lead, part.end
        if part.ticked or not part.prompt:
            continue
        context = "\n\n".join(filter(None, [above, lead, below, part.heading]))
        if (size := size + len(context)) > MAX_CHARS:
            raise file.fault(part.start + 1, TOO_LONG)
        name = namer.unique(slug(part.heading) if part.heading else slug(part.prompt, words=5))
        yield (
            part.start + 1,
            {"prompt": part.prompt, "name": name} | ({"context": context} if context else {}),
        )


def _text(lines: list[str]) -> str:
    """`lines` without the blank lines and rules around them. The first line keeps its indent."""
    kept = [index for index, line in enumerate(lines) if line.strip() and not _RULE.fullmatch(line)]
    return "\n".join(lines[kept[0] : kept[-1] + 1]).rstrip() if kept else ""


def _unboxed(text: str) -> tuple[str, bool]:
    box = _BOX.match(text)
    return (text[box.end() :], box[1] != " ") if box else (text, False)


def _spans(blocks: list[Token], kind: str) -> list[tuple[int, int]]:
    return [(block.map[0], block.map[1]) for block in blocks if block.type == kind and block.map]


def _sections(blocks: list[Token], lines: list[str]) -> Iterator[_Part]:
    # Only `##` ends a section: a line that starts with one `#` may be a comment in a shell command.
    starts = [start for start, _ in _spans(blocks, "heading_open") if _SECTION.match(lines[start])]
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=False):
        heading, ticked = _unboxed(re.sub(r"[ \t]#++$", "", lines[start].strip()[2:]).strip())
        yield _Part(start, end, _text(lines[start + 1 : end]) or heading, heading, ticked)


def _items(blocks: list[Token], lines: list[str]) -> Iterator[_Part]:
    for start, end in _spans(blocks, "list_item_open"):
        marker = _MARKER.match(lines[start])
        assert marker
        indent = re.compile(rf"^(?:{marker[1][:200]})?(?: {{0,3}}\t| {{0,{max(len(marker[2]), 2)}}})")
        nested = [indent.sub("", line) for line in lines[start + 1 : end]]
        prompt, ticked = _unboxed("\n".join([lines[start][marker.end() :], *nested]).strip())
        yield _Part(start, end, prompt, ticked=ticked)


def _lines(file: TextFile, blocks: list[Token], lines: list[str]) -> Iterator[_Part]:
    """A task for each line but titles and comments. A code fence belongs to the line above it."""
    fences = dict(_spans(blocks, "fence"))
    loose = dict(_spans(blocks, "html_block"))
    for start, end in _spans(blocks, "heading_open"):
        if end - start == 1 or (end - start == 2 and "=" in lines[end - 1]):
            loose[start] = end
    start = count = 0
    while start < len(lines):
        if start in loose or not _text([lines[start]]):
            start = loose.get(start, start + 1)
            continue
        if (count := count + 1) > MAX_TASKS:
            raise file.fault(start + 1, TOO_MANY)
        end = fences.get(start, start + 1)
        while end in fences or (end < len(lines) and not lines[end].strip()):
            end = fences.get(end, end + 1)
        prompt, ticked = _unboxed("\n".join(lines[start:end]).strip())
        yield _Part(start, end, prompt, ticked=ticked)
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
