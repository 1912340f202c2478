"""The boxes of a Markdown file as items, under the headings and bullets that hold them."""

import re
from collections import Counter
from collections.abc import Iterable

from fanfold.backlogs.items import Item
from fanfold.backlogs.outline import BULLET, Outline, Part, trimmed
from fanfold.core.names import Namer, slug
from fanfold.core.text import listing, one_line

STEP_ID = r"T\d{3,5}(?:[a-zA-Z]\d?|[.-][A-Z\d]{1,4}(?<!-T\d{3}))?(?![a-zA-Z\d])"
_ID = re.compile(
    rf"[*_`\[]*+(?:\[P\] )?(?:(?P<step>{STEP_ID})"
    r"|(?P<number>\d{1,6}(?:(?:\.\d{1,6}){1,9}[a-z]?(?![a-zA-Z\d])|[a-z]?(?=\.(?!\d)))))"
)
_TAG = re.compile(r"(?<!\S)#([^\W\d][\w/-]*)")


def written_id(part: Part) -> str:
    """Such as T012 or 2.1, if its title starts with one."""
    found = _ID.match(part.title)
    return found["step"] or found["number"] if found else ""


def left_out(why: str, parts: Iterable[Part]) -> list[str]:
    """A notice, if there are any."""
    names = [f"{one_line(part.title, 40)!r} (line {part.line + 1})" for part in parts]
    return [f"Not run, {why}: {listing(names, 5)}."] if names else []


class Checklist:
    """An item's id does not depend on the format, which may be unknown when the file is read to be ticked."""

    def __init__(self, outline: Outline) -> None:
        self.outline, self._ids = outline, Namer()
        for part in reversed(outline.parts):
            assert part.parent
            part.steps += part.is_step and bool(part.steps or part.title.strip() or self._body(part).strip())
            part.parent.steps += part.steps
        kept = self._gather_lines()
        self.items: dict[Part, Item] = {}
        self.top: dict[Part, Part] = {}
        """For each step, the outermost step that it is part of."""
        for part in kept:
            self.items[part] = self._step(part) if part.is_step else self._heading(part)
        self._count_twins()
        asides = [
            item.context or f"- {item.title}"
            for part, item in self.items.items()
            if part.is_aside and item.state != "finished"
        ]
        self.context = "\n\n".join(filter(None, [self._text(outline.root), "\n".join(asides)]))

    def new_id(self, wanted: str) -> str:
        return self._ids.unique(wanted)

    def notices(self) -> list[str]:
        parts = (part for part, item in self.items.items() if part.is_aside and item.state == "deferred")
        return left_out("being in a section that holds no tasks", parts)

    def unboxed(self) -> list[Part]:
        """The bullets, and the sections of a file whose headings have boxes, that stand among boxes."""
        lists = {(part.parent, part.level) for part, top in self.top.items() if part is top}
        return [
            part
            for part in self.outline.parts
            if (part.parent, part.level) in lists and not part.steps and not part.is_aside and part.title
        ]

    def _count_twins(self) -> None:
        keys = {
            part: (None if part is top else part.parent, self.items[part].title)
            for part, top in self.top.items()
        }
        alike = Counter(keys.values())
        for part, (above, title) in keys.items():
            self.items[part].twins = alike[above, title] - 1 + (self.items[above].twins if above else 0)

    def _gather_lines(self) -> list[Part]:
        """The parts that become items. The lines of the others go to the nearest of these above them."""
        home = {self.outline.root: self.outline.root}
        for part in self.outline.parts:
            assert part.parent
            above = home[part.parent]
            if part.steps and (part.is_step or not above.is_step):
                home[part], part.parent = part, above
            else:
                home[part] = above
                above.lines += [] if part.is_step else part.lines
        return [part for part in self.outline.parts if home[part] is part]

    def _text(self, part: Part) -> str:
        return trimmed([self.outline.lines[number] for number in sorted(part.lines)])

    def _body(self, part: Part) -> str:
        """What stands below its first line, less its indent."""
        lines = [self.outline.lines[number] for number in sorted(part.lines)[1:]]
        if part.level < BULLET or not lines:
            return trimmed(lines)
        bullet = part.marker.lstrip(" \t>")
        margin = part.marker.removesuffix(bullet)
        margin_end = r"(?:[ \t]*>)+ ?" if ">" in margin else re.escape(margin[:200])
        indent = re.compile(rf"^(?:{margin_end})?(?: {{0,3}}\t| {{0,{min(max(len(bullet), 2), 20)}}})")
        return "\n".join(indent.sub("", line, 1) for line in lines)

    def _heading(self, part: Part) -> Item:
        above = self.items.get(part.parent or part)
        return Item(
            id=self.new_id(f"section-{slug(part.title)}"),
            title=part.title,
            text=part.title,
            line=part.line + 1,
            state="heading",
            parent=above.id if above else None,
            labels=_TAG.findall(part.title),
            context=self._text(part),
        )

    def _step(self, part: Part) -> Item:
        above = self.items.get(part.parent or part)
        top = self.top[part] = self.top.get(part.parent or part, part)
        text = f"{part.title}\n{self._body(part)}".strip()
        title = text.partition("\n")[0].strip()
        within = f"{above.id[-100:]}/" if above and top is not part else ""
        if depth := within and sum(each.is_step for each in part.lineage()) - 1:
            text = "  " * (depth - 1) + "- " + text.replace("\n", "\n" + "  " * depth)
        own_id = self.new_id(written_id(part) or within + slug(title))
        return Item(
            id=own_id,
            title=title,
            text=text,
            line=part.line + 1,
            state="deferred" if part.is_aside and part.state == "open" else part.state,
            parent=above.id if above else None,
            task=own_id if top is part else self.items[top].id,
            labels=_TAG.findall(title),
            tick=part.tick,
        )
