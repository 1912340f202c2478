"""A Markdown file as a tree of headings, bullets and boxes.

It goes by lines and indents. A CommonMark parser would be five times slower, and would miss the boxes that
people type without a bullet or a space.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from fanfold.backlogs.items import State, Tick
from fanfold.core.task import MAX_TASKS
from fanfold.formats.textfile import MAX_CHARS, MAX_NESTING, TOO_DEEP, TOO_LONG, TOO_MANY, TextFile

MAX_LINES = 2_000_000
BULLET = 8
"""The level of a list item. Headings have 1 to 6, and a line such as "Notes:" has 7."""

_START = re.compile(
    r"(?P<indent>\s*+)(?P<quote>(?>> ?)*+)(?P<inner>\s*+)"
    r"(?:(?P<hashes>#{1,6})(?:\s++|$))?(?P<bullet>(?>(?:[-*+•]|\d{1,9}[.)])(?:\s++|(?=\[)|$))*+)"
    r"(?:\[(?P<mark>\s{0,3}(?:[xX\u0445\u0425✓✔✅☑]\ufe0f?\s?)?|[-~/>!?])\]"
    r"(?![(\[:])(?P<star>\\?\*(?=\s))?\s*+)?"
)
_HALF_BOX = re.compile(r"\[[xX]?(?:$|\s[^\[\]]*+(?:\[|$))|[xX]?\](?:\s|$)")
_FENCE = re.compile(r"`{3,}+(?!.*`)|~{3,}+")
_RULE = re.compile(r"\s*([-=*_])(?> ?\1){2,}+\s*")
_ASIDE = re.compile(
    r"[\W\d_]*+(?:(?P<excluded>out[ -]of[ -]scope|not in scope|non[ -]?goals?|won.?t (?:do|fix)|will not do"
    r"|(?:what we(?:.re| are) )?not doing|not planned)\b.*"
    r"|(?:(?:already |recently )?(?:done|completed|finished)(?: tasks| items| work)?|cancell?ed)"
    r"(?:\W*?(?:[:(—\u2013]|\s-\s).*)?"
    r"|(?:(?:implementation|additional|general|technical|design|other|important) )?notes?(?: \(.*)?"
    r"|备注|已完成|非目标|備考|メモ|完了|対象外|메모|완료|notas|notizen|erledigt"
    r"|(?P<prose>background|context|overview|references"
    r"|goals?|risks?|(?:open )?questions|assumptions))[\W\d_]*+",
    re.IGNORECASE,
)


@dataclass(slots=True, eq=False)
class Part:
    title: str
    line: int
    """From 0."""
    level: int
    parent: "Part | None" = None
    indent: int = 0
    marker: str = ""
    """What stands before the title or its box."""
    state: State = "heading"
    """Any other makes it a step, as a box is."""
    tick: Tick | None = None
    is_optional: bool = False
    is_aside: bool = False
    """It is, or is in, a section such as "Notes"."""
    steps: int = 0
    """How many it holds, itself included."""
    lines: list[int] = field(default_factory=list)

    @property
    def is_step(self) -> bool:
        return self.state != "heading"

    def lineage(self) -> Iterator["Part"]:
        part: Part | None = self
        while part:
            yield part
            part = part.parent


def trimmed(lines: list[str]) -> str:
    """`lines` without the blank lines and rules around them. The first line keeps its indent."""
    kept = [index for index, line in enumerate(lines) if line.strip() and not _RULE.fullmatch(line)]
    return "\n".join(lines[kept[0] : kept[-1] + 1]).rstrip() if kept else ""


def text_around(
    file: TextFile, lines: list[str], spans: list[tuple[int, int]], last: str = ""
) -> Iterator[str]:
    """For each span of lines, the text above the first, the latest between two, and that below the last."""
    if not spans:
        return
    above, below = trimmed(lines[: spans[0][0]]), trimmed(lines[spans[-1][1] :])
    context, previous, size = None, spans[0][0], 0
    for start, end in spans:
        if (lead := trimmed(lines[previous:start])) or context is None:
            context = "\n\n".join(filter(None, [above, lead, below, last]))
        if (size := size + len(context)) > MAX_CHARS:
            raise file.fault(start + 1, TOO_LONG)
        previous = end
        yield context


def _aside(title: str) -> re.Match[str] | None:
    return _ASIDE.fullmatch(title.replace("\xa0", " ")) if len(title) < 100 else None


class Outline:
    def __init__(self, file: TextFile, labels: bool = False) -> None:
        """With `labels`, a line such as "Out of scope:" is a heading for the list below it."""
        if file.text.count("\n") > MAX_LINES:
            raise file.fault(MAX_LINES + 1, f"More than {MAX_LINES:,} lines. Split it into several files.")
        self.file, self.lines, self._labels = file, file.text.split("\n"), labels
        self.root = self._last = Part("", -1, 0)
        self.parts: list[Part] = []
        self.title: Part | None = None
        """The heading of the whole file."""
        self._half_boxes: list[int] = []
        self.boxes = number = 0
        while number < len(self.lines):
            end = self._read(number)
            self._last.lines += range(number, end)
            number = end
        if self._half_boxes and self.boxes:
            raise file.fault(self._half_boxes[0] + 1, "This box is half written. Make it [ ] or [x].")
        tops = [part for part in self.parts if part.level == 1]
        self.title = tops[0] if len(tops) == 1 and tops[0] is self.parts[0] else None
        for part in self.parts:
            part.is_aside = bool(part.parent and part.parent.is_aside) or self._starts_an_aside(part)

    def _starts_an_aside(self, part: Part) -> bool:
        if part.is_step or part is self.title or not (found := _aside(part.title)):
            return False
        if self.boxes:  # A box under "Background" is still work.
            return not found["prose"] and (self._labels or part.level < BULLET)
        is_top = part.parent and part.parent.level < BULLET
        return part.level < BULLET or bool(found["excluded"] and is_top)

    def _read(self, number: int) -> int:
        """Makes `_last` the part that this line is in, and gives the next line to read."""
        line = self.lines[number]
        start = _START.match(line)
        assert start
        rest = line[start.end() :]
        if not line[start.end("inner") :]:
            return number + 1
        indent = len((start["indent"] + start["inner"]).expandtabs(4))
        is_box, is_rule = _is_box(start), _RULE.fullmatch(line)
        if start["hashes"] and (not indent or (indent < 4 and self._last.level < BULLET)):
            title = rest if is_box else line[start.end("hashes") :]
            self._add(Part(re.sub(r"\s#++$", "", title.strip()), number, len(start["hashes"])), start)
        elif is_box or (start["bullet"].strip("-*+") and not is_rule and not start["hashes"]):
            marker = line[: start.end("bullet")]
            self._add(
                Part(rest if is_box else line[len(marker) :], number, BULLET, None, indent, marker), start
            )
            if not is_box and _HALF_BOX.match(rest):
                self._half_boxes.append(number)
        elif not indent and (level := self._level_of_text(number)):
            self._add(Part(line.strip(), number, level), start)
            return number + (2 if level < 3 else 1)
        else:
            follows = number > 0 and bool(self.lines[number - 1].strip(" \t>"))
            is_block = is_rule or _FENCE.match(rest) or rest.startswith("<!--")
            is_lazy = follows and not is_block and bool(self._last.marker.strip(" \t>"))
            is_lazy = is_lazy and (not start["quote"] or ">" in self._last.marker)
            while not is_lazy and self._last.parent and self._ends_at(indent, follows):
                self._last = self._last.parent
        return number + 1 if start["hashes"] else self._end_of_block(number, rest)

    def _ends_at(self, indent: int, follows: bool) -> bool:
        last = self._last
        return indent <= last.indent if last.level == BULLET else last.level == BULLET - 1 and not follows

    def _level_of_text(self, number: int) -> int:
        """That of a heading which is underlined, or is a label. Else 0."""
        line, below = self.lines[number].strip(), "".join(self.lines[number + 1 : number + 2]).strip()
        is_apart = not number or not self.lines[number - 1].strip()
        if is_apart and len(below) > 3 and not (below.strip("=") and below.strip("-")) and line[0].isalnum():
            return 1 if "=" in below else 2
        is_label = (
            self._labels and line.endswith((":", "**")) and (found := _aside(line)) and not found["prose"]
        )
        return BULLET - 1 if is_label else 0

    def _add(self, part: Part, start: re.Match[str]) -> None:
        parent = self._last
        while parent.parent and not self._holds(parent, part):
            parent = parent.parent
        part.parent = self._last = parent
        if _is_box(start):
            mark = start["mark"]
            part.state = "finished" if mark.strip().strip("-~/>!?") else "open"
            part.tick = Tick(part.line + 1, start.start("mark") - 1, f"[{mark}]", "[x]")
            if part.state == "open" and re.fullmatch(r"~~(?:(?!~~).)+~~\W*(?:\(.*\))?", part.title.strip()):
                part.state = "deferred"
            part.is_optional = bool(start["star"])
            self.boxes += 1
            if self.boxes > MAX_TASKS:
                raise self.file.fault(part.line + 1, TOO_MANY)
        if part.indent >= MAX_NESTING and sum(each.level == BULLET for each in part.lineage()) > MAX_NESTING:
            raise self.file.fault(part.line + 1, TOO_DEEP)
        self.parts.append(part)
        self._last = part

    def _holds(self, parent: Part, part: Part) -> bool:
        if parent.level == BULLET:
            return part.level == BULLET and part.indent > parent.indent + 1
        if parent.level == BULLET - 1 and part.level == BULLET:  # A blank line ends a label's list.
            return bool(self.lines[part.line - 1].strip()) or parent is self.parts[-1]
        return parent.level < part.level

    def _end_of_block(self, number: int, rest: str) -> int:
        """The line after the code fence or comment that starts here, or else the next line."""
        fence = _FENCE.match(rest)
        if not fence and (not rest.startswith("<!--") or "-->" in rest):
            return number + 1
        hides_a_box = False
        for later in range(number + 1, len(self.lines)):
            line = self.lines[later]
            text = line.lstrip(" \t>").rstrip()
            if (text.startswith(fence[0]) and not text.strip(text[0])) if fence else "-->" in line:
                return later + 1
            if "[" in line and (start := _START.match(line)) and _is_box(start):
                if self._last.level == BULLET and len(start["indent"].expandtabs(4)) <= self._last.indent:
                    return later  # It ends with the list item that it is in.
                hides_a_box = True
        if hides_a_box:
            what, end = ("code fence", fence[0]) if fence else ("comment", "-->")
            raise self.file.fault(number + 1, f"This {what} is never closed. End it with {end}.")
        return len(self.lines)


def _is_box(start: re.Match[str]) -> bool:
    """With no bullet or heading before it, anything but the usual box is more likely to be code."""
    if start["mark"] is None:
        return False
    is_apart = start[0][-1].isspace() or start.end() == len(start.string)
    if start["bullet"] or start["hashes"]:
        return is_apart or start["mark"] in (" ", "x", "X")
    return is_apart and start["mark"] in (" ", "x", "X")
