"""OpenSpec's tasks.md: steps such as `- [ ] 1.1`, in groups that are done in the order of the file."""

import re

from fanfold.backlogs.checklist import Checklist
from fanfold.backlogs.items import Backlog, Document
from fanfold.backlogs.spec import BOX, Spec, in_turn, is_beside, is_under, may_be_spec

_BOX = re.compile(rf"{BOX}(\d+\.\d)?", re.MULTILINE)
_TITLE = re.compile(r"\s*+(?:##? Implementation Tasks\b|## 1\. Implementation\n)")
_SPEC_KIT = re.compile(r"\bT001\b")
_FIRST_OF_GROUP = re.compile(
    rf"^#{{2,4}} [^\d\n]{{0,12}}(\d+)\b.*\n(?:[^#\n].*\n|\n){{0,9}}?{BOX}\1\.1\b", re.MULTILINE
)


def read(document: Document) -> Backlog | None:
    text = document.file.text
    if not may_be_spec(document) or not (numbers := _BOX.findall(text)):
        return None
    is_numbered = "1.1" in numbers and numbers.count("") <= len(numbers) / 2
    is_placed = is_under(document, "openspec", "changes") or is_beside(document, "proposal.md")
    is_titled = _TITLE.match(text) and not _SPEC_KIT.search(text)
    if not (is_numbered or is_placed or is_titled or _FIRST_OF_GROUP.search(text)):
        return None
    spec = Spec(document)
    if not spec.outline.boxes:
        return None
    boxes = Checklist(spec.outline)
    groups = spec.groups(boxes)
    in_turn([group] for group in groups)
    return spec.backlog("OpenSpec", boxes, groups, "proposal.md", "design.md", "specs/**/spec.md")
