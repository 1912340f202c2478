"""Kiro's tasks.md, also as cc-sdd writes it: parents such as `- [ ] 2.`, with leaves such as `- [ ] 2.1`."""

import heapq
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from fanfold.backlogs.checklist import Checklist, left_out, written_id
from fanfold.backlogs.items import Backlog, Document
from fanfold.backlogs.outline import Outline, Part
from fanfold.backlogs.spec import BOX, Group, Spec, in_turn, is_beside, is_under, may_be_spec, side_by_side
from fanfold.core.text import listing, one_line

_NUMBERED = re.compile(rf"{BOX}\d+\.", re.MULTILINE)
_SIGN = re.compile(
    r"""^# Implementation Plan|^[ \t]*+- [_*]{1,2}(?:Requirements?|Depends|Boundary|要件|需求)\b"""
    r'|"waves"\s*:'
    rf"|^[ \t]*+- _[^_:\n]{{1,20}}[:\uff1a] ?\d+\.\d|\[.\]\\?\* \d|{BOX}[\d.]++\*? \(P\)"
    rf"|{BOX}(\d+)\. .*\n(?:[ \t].*\n|\n){{0,20}}?{BOX}\1\.1\b",
    re.MULTILINE,
)
_MARKS = re.compile(r"[*_`]{0,2}[\d.]*+[a-z]?(?P<optional>\\?\*(?= ))?\s*+(?P<parallel>\(P\))?[\s*]*+")
_CHECKPOINT = re.compile(
    r"(?:\w+ ){0,2}?(?:checkpoint|punto de control"
    r"|\w{0,3}(?:检查点|檢查點|チェックポイント|체크포인트))(?: final)?"
    r"\s*+(?:$|[-—\u2013:\uff1a(\d*])",
    re.IGNORECASE,
)
_DEPENDS = re.compile(r"^[^\w\n]*+_Depends(?: on)?:(.*)", re.MULTILINE)
_WAVES = re.compile(r'"waves"\s*+:\s*+(?=\[)')


def read(document: Document) -> Backlog | None:
    text = document.file.text
    if not may_be_spec(document) or "[" not in text:
        return None
    is_signed = _NUMBERED.search(text) and (is_beside(document, "requirements.md") or _SIGN.search(text))
    if not (is_signed or is_under(document, ".kiro", "specs")):
        return None
    spec = Spec(document)
    if not (leads := _parents(spec.outline)) and not spec.outline.boxes:
        return None
    boxes = Checklist(spec.outline)
    groups = spec.groups(boxes, leads)
    optional = _defer_optional(boxes, document)
    spec.notices += left_out(
        "being optional (--only runs one)", [p for p in optional if boxes.items[p].state == "deferred"]
    )
    for step in (step for group in groups for step in group.steps):
        step.after = re.findall(r"\d+(?:\.\d+)*", " ".join(_DEPENDS.findall(step.text)))
    work: list[Group] = []
    checkpoints = defaultdict[Group, list[Group]](list)
    for group in groups:
        if work and _CHECKPOINT.match(group.item.title, _marks(group.item.title).end()):
            checkpoints[work[-1]].append(group)
            group.join(work[-1])
        else:
            work.append(group)
    for group, its in checkpoints.items():
        group.steps += [step for each in its for step in each.steps]
        group.parts += [part for each in its for part in each.parts]
        for each in its:
            each.item.parent = group.item.id
    waves = _waves(spec, boxes)
    in_turn(_by_waves(work, waves, optional) if waves else side_by_side(work, _is_parallel))
    return spec.backlog("Kiro", boxes, work, "requirements.md", "bugfix.md", "design.md", "research.md")


def _marks(title: str) -> re.Match[str]:
    found = _MARKS.match(title)
    assert found
    return found


def _is_parallel(group: Group) -> bool:
    """A leaf's (P) is about the other leaves of its parent, which are in the same task."""
    return bool(_marks(group.item.title)["parallel"])


def _parents(outline: Outline) -> set[Part]:
    """A leaf that is not indented is put under its parent here."""
    parents: set[Part] = set()
    last, number = None, ""
    for part in outline.parts:
        if not part.is_step or any(each.is_step for each in part.lineage() if each is not part):
            continue
        written = written_id(part)
        if written[:1].isdigit() and "." not in written:
            parents.add(last := part)
            number = written
        elif last and written.startswith(f"{number}."):
            part.parent = last
    return parents


def _defer_optional(boxes: Checklist, document: Document) -> dict[Part, None]:
    """The optional steps, with those that they hold."""
    optional: dict[Part, None] = {}
    for part in boxes.top:
        item = boxes.items[part]
        if part.is_optional or _marks(item.title)["optional"] or part.parent in optional:
            optional[part] = None
            named = (boxes.items[each].id for each in part.lineage() if each in optional)
            if item.state == "open" and not any(each in document.only for each in named):
                item.state = "deferred"
    return optional


def _waves(spec: Spec, boxes: Checklist) -> dict[str, int]:
    """The place of each step's wave. JSON in the text of a step is not the graph."""
    file = spec.outline.file
    in_steps = {line for part in boxes.top for line in part.lines}
    starts = islice(_WAVES.finditer(file.text), 100)
    if not (start := next((each for each in starts if file.line_at(each.start()) - 1 not in in_steps), None)):
        return {}
    try:
        waves, _ = json.JSONDecoder(parse_float=str, parse_int=str).raw_decode(file.text, start.end())
        lists = [wave if isinstance(wave, list) else wave["tasks"] for wave in waves]
        found = {str(step): place for place, steps in enumerate(lists) for step in steps}
    except json.JSONDecodeError as error:
        raise file.fault(error.lineno, f"The waves are not valid JSON: {error.msg}.") from None
    except (KeyError, TypeError, RecursionError):
        advice = 'Each wave needs a list of ids, as in {"tasks": ["1.1"]}.'
        raise file.fault(file.line_at(start.start()), advice) from None
    if unknown := sorted(found.keys() - {item.id for item in boxes.items.values()}):
        spec.notices.append(
            one_line(f"The waves name steps that are not in the file: {listing(unknown, 5)}.")
        )
    return found


def _by_waves(
    groups: list[Group], waves: dict[str, int], optional: dict[Part, None]
) -> Iterator[list[Group]]:
    """Groups that span the same waves run together. Where spans overlap, the file's order decides."""
    spans = defaultdict[tuple[tuple[int, int], tuple[int, int]], list[Group]](list)
    latest = -1
    for place, group in enumerate(groups, 2):
        listed = [
            (part, step) for part, step in zip(group.parts, group.steps, strict=True) if step.id in waves
        ]
        listed = [each for each in listed if each[0] not in optional] or listed
        own = [waves[step.id] for _, step in [each for each in listed if each[1].state == "open"] or listed]
        if own:
            is_long = min(own) < max(own)
            spans[(min(own), is_long), (max(own), -is_long)].append(group)
            latest = max(latest, *own)
        else:  # It comes after all that stands above it.
            spans[(latest, place), (latest, place)].append(group)
    waiting = sorted(((*span, place) for place, span in enumerate(spans)), reverse=True)
    ready: list[int] = []
    stages, done = list(spans.values()), set[int]()
    for _, end, place in sorted(waiting, key=lambda each: each[1]):
        while waiting and waiting[-1][0] <= end:
            heapq.heappush(ready, waiting.pop()[2])
        while place not in done:
            done.add(first := heapq.heappop(ready))
            yield stages[first]
