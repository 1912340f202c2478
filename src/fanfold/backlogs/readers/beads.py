"""The `issues.jsonl` of beads, or the list that `bd list --json` prints. Only beads may write it."""

from datetime import UTC, datetime

from fanfold.backlogs.items import Backlog, Document, Item, State
from fanfold.backlogs.readers.records import (
    Record,
    described,
    entries,
    field,
    find_records,
    is_set,
    linked,
    mapping,
    number,
    text,
    with_lines,
)
from fanfold.core.text import listing, one_line

_STATES: dict[str, State] = {"closed": "finished", "tombstone": "finished"}
_STATES |= {"deferred": "deferred", "pinned": "deferred"}
_NO_WORK = ("merge-request", "gate", "molecule", "message", "agent", "role", "rig")
"""The types that `bd ready` leaves out."""
_ORDERING = ("blocks", "waits-for")
_SECTIONS = {
    "description": "",
    "design": "Design",
    "acceptance_criteria": "Acceptance criteria",
    "notes": "Notes",
}


def read(document: Document) -> Backlog | None:
    found = find_records(document, _is_bead) if '"title"' in document.file.text else []
    issues = [each for each in found if mapping(each).get("_type", "issue") == "issue"]
    if not issues:
        return None
    # A merge by git can leave two versions of an issue.
    lines = sorted(with_lines(document, issues, "id", "title"), key=lambda each: field(each[1], "updated_at"))
    by_id = {item.id: item for item in (_item(*each) for each in lines)}
    held = [text(each["id"]) for each in issues if _is_held(each) and field(each, "status") not in _STATES]
    put_off = {text(each["id"]) for each in issues if _is_put_off(each)}
    for item in by_id.values():
        if item.state == "open" and item.parent in put_off:
            item.state = "deferred"
            held.append(item.id)
    items = sorted(linked(by_id.values()), key=lambda item: (-item.priority, item.line))
    notices = [one_line(f"Not run, as `bd ready` leaves them out: {listing(held, 5)}.", 500)] if held else []
    return Backlog(format="beads", items=items, notices=notices, is_partial=True)


def _is_held(issue: Record) -> bool:
    """Whatever its status, it is no work, or none yet."""
    is_marked = any(is_set(issue.get(key)) for key in ("pinned", "is_template", "ephemeral"))
    links = entries(issue.get("dependencies"))
    only_on_failure = any(mapping(link).get("type") == "conditional-blocks" for link in links)
    return is_marked or only_on_failure or _is_put_off(issue) or issue.get("issue_type") in _NO_WORK


def _is_put_off(issue: Record) -> bool:
    is_early = "defer_until" in issue and field(issue, "defer_until") > datetime.now(UTC).isoformat()
    return is_early or issue.get("status") == "deferred"


def _is_bead(record: Record) -> bool:
    keys = record.keys()
    if "_type" in keys and keys >= {"key", "value"}:  # One of its memories.
        return True
    is_likely = "issue_type" in keys or "acceptance_criteria" in keys or keys >= {"priority", "created_at"}
    is_likely = is_likely or any(
        "depends_on_id" in mapping(each) for each in entries(record.get("dependencies"))
    )
    is_plain = keys <= {"id", "title", "description", "status", "priority"} and "-" in field(record, "id")
    is_plain = is_plain and record.get("status") in ("open", "in_progress", *_STATES)
    return (
        keys >= {"id", "title"}
        and keys.isdisjoint(["number", "identifier", "passes"])
        and (is_likely or is_plain)
    )


def _item(line: int, issue: Record) -> Item:
    links = [
        (field(link, "type", "dependency_type") or "blocks", field(link, "depends_on_id", "id"))
        for link in entries(issue.get("dependencies"))
    ]
    title, kind = text(issue["title"]), field(issue, "issue_type")
    comments = [field(comment, "text") for comment in entries(issue.get("comments"))]
    return Item(
        id=text(issue["id"]),
        title=title,
        text=described(title, issue | {"comments": comments}, _SECTIONS | {"comments": "Comments"}),
        line=line,
        state=_STATES.get(field(issue, "status").lower(), "deferred" if _is_held(issue) else "open"),
        parent=next((other for how, other in links if how == "parent-child"), None),
        after=[other for how, other in links if how in _ORDERING],
        priority=2 - round(number(issue.get("priority"), 2)),
        labels=[kind, *map(text, entries(issue.get("labels")))],
    )
