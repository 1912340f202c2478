"""A plain list in Markdown or text. It is the last resort, so it declines nothing."""

from collections.abc import Container

from fanfold.backlogs.checklist import Checklist, left_out
from fanfold.backlogs.front_matter import front_matter
from fanfold.backlogs.items import Backlog, Document, Item
from fanfold.backlogs.outline import BULLET, Outline, text_around
from fanfold.core.names import slug


def read(document: Document) -> Backlog:
    head = front_matter(document.file)
    options, notices = head.options()
    outline, context = Outline(head.body, labels=True), ""
    boxes = Checklist(outline) if outline.boxes else None
    has_open = boxes and any(item.state == "open" for item in boxes.items.values())
    is_plain = not boxes or _is_plain(boxes, document.resumed)
    if boxes and (has_open or not is_plain):
        items, context, left = _from_boxes(boxes)
        for item in items if is_plain else ():
            item.tick = None  # Once all were ticked, the next run would take the remarks for tasks.
    else:
        from fanfold.backlogs.unboxed import read_unboxed  # Its parser is slow to import.

        items, asides = read_unboxed(head.body, [part for part in outline.parts if part.is_aside])
        left = left_out("but given as context", asides)
    if not items:
        raise document.file.fault(1, " ".join(["There are no tasks. Add a list of them.", *left]))
    return Backlog(
        format="Markdown", items=items, context=context, notices=notices + left, is_own=True, options=options
    )


def _is_plain(boxes: Checklist, resumed: Container[str]) -> bool:
    """Whether, but for open boxes, it is a list with none in which some items have been given an `[x]`."""
    has_sections = any(part.level == 2 for part in boxes.outline.parts)  # Those are then its tasks.
    unboxed = [part for part in boxes.unboxed() if part.level == 2 or not has_sections]
    ticked = sum(part is top for part, top in boxes.top.items())
    most = len(unboxed) >= ticked > 0 if has_sections else len(unboxed) > ticked
    return most or any(slug(part.title, words=5) in resumed for part in unboxed)


def _from_boxes(boxes: Checklist) -> tuple[list[Item], str, list[str]]:
    """The items, the context of them all, and notices."""
    outline, items = boxes.outline, boxes.items
    tops = [part for part, top in boxes.top.items() if part is top]
    for part in tops:
        items[part].name = slug(items[part].title if part.level < BULLET else items[part].text, words=5)
    struck = [part for part in boxes.top if part.tick and part.tick.old == "[-]" and not part.is_aside]
    for part in boxes.top:
        if part.parent and part.parent.is_step and items[part.parent].state == "deferred":
            items[part].state = "deferred" if part.state == "open" else part.state
        elif part.tick and part.tick.old == "[-]":
            items[part].state = "deferred"
    notices = [
        *boxes.notices(),
        *left_out("being cancelled with [-]", struck),
        *left_out("having no box", boxes.unboxed()),
    ]
    if any(part.level == 2 or part.is_aside for part in outline.parts) or any(
        (part.level == BULLET) != part.is_step for part in items
    ):
        return list(items.values()), boxes.context, notices
    # With no sections to go by, the text between two lists is for the second.
    ends = {top: max(part.lines) + 1 for part, top in boxes.top.items()}
    spans = [(top.line, max(ends[top], max(top.lines) + 1)) for top in tops]
    for item in items.values():
        item.context = ""
    for top, context in zip(tops, text_around(outline.file, outline.lines, spans), strict=True):
        items[top].context = context
    return list(items.values()), "", notices
