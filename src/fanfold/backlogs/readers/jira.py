"""Jira's export in CSV, and the issues that its REST API gives."""

import re
from typing import Any

from fanfold.backlogs.items import Backlog, Document, Item, State
from fanfold.backlogs.readers.records import (
    PRIORITIES,
    Quoting,
    Record,
    Table,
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

_KEYS = ("issue key", "work item key", "key")
_PARENTS = ("parent key", "parent", "parent id", "custom field (epic link)")
_BLOCKED_BY, _BLOCKS = "inward issue link (blocks)", "outward issue link (blocks)"
_SECTIONS = {"description": "", "environment": "Environment", "acceptance criteria": "Acceptance criteria"}
_SECTIONS["custom field (acceptance criteria)"] = "Acceptance criteria"
_COLUMNS = {*_KEYS, *_PARENTS, *_SECTIONS, _BLOCKED_BY, _BLOCKS, "summary", "issue id", "comment"}
_COLUMNS |= {"issue type", "status", "status category", "resolution", "resolved", "priority", "labels"}
_COLUMNS.add("reporter")
_CATEGORIES: dict[str, State] = dict.fromkeys(["new", "to do", "indeterminate", "in progress"], "open")
_CATEGORIES |= {"done": "finished", "complete": "finished"}
_ENDED = ("closed", "resolved", "completed", "cancelled", "canceled", "won't do", "rejected", "declined")
_KEY = re.compile(r"\w+-\d+")


def read(document: Document) -> Backlog | None:
    is_likely = '"fields"' in document.file.text or '"issues"' in document.file.text
    return _from_api(document) if is_likely and document.plain_json.values else _from_table(document)


def _from_api(document: Document) -> Backlog | None:
    found, page = find_records(document, _is_issue), mapping(document.plain_json.values[-1])
    if not found and (page.get("issues") != [] or page.keys().isdisjoint(["total", "isLast"])):
        return None
    rows = [(line, _as_row(issue)) for line, issue in with_lines(document, found, "key", "fields")]
    is_cut = page.get("isLast") is False or number(page.get("total"), 0) > len(rows)
    return _backlog(rows, ["The search has more results than this file holds."] if is_cut else [])


def _from_table(document: Document) -> Backlog | None:
    table = Table.find(document.file, _COLUMNS, "summary")
    key = next((each for each in _KEYS if table and each in table.names), "")
    if not table or not {key, "summary", "status" if key == "key" else key} <= set(filter(None, table.names)):
        return None
    rows = list(table.rows(key))
    if odd := [line for line, row in rows if not _KEY.fullmatch(field(row, key))]:
        if len(odd) == len(rows):
            return None
        raise document.file.fault(
            odd[0], "This row has no key such as SHOP-12. Give it one, or delete the row."
        )
    for _, row in rows:  # A comment's cell has its date, its author's id and its text.
        row["comment"] = [
            ("", each.split(";", 2)[-1] if re.match(r"\d[^;]{5,30};[^;]*;", each) else each)
            for each in entries(row.get("comment"))
        ]
    return _backlog(rows, table.notices)


def _is_issue(record: Record) -> bool:
    return "summary" in mapping(record.get("fields")) and "key" in record


def _as_row(issue: Record) -> Record:
    fields = mapping(issue["fields"])
    links = [
        link
        for link in map(mapping, entries(fields.get("issuelinks")))
        if field(link.get("type"), "name").lower() == "blocks"
    ]
    comments = fields.get("comment")
    return {
        "key": issue["key"],
        "summary": fields.get("summary"),
        "description": _markdown(fields.get("description")),
        "environment": _markdown(fields.get("environment")),
        "status": field(fields.get("status"), "name"),
        "status category": field(mapping(fields.get("status")).get("statusCategory"), "key", "name"),
        "resolution": field(fields.get("resolution"), "name"),
        "priority": field(fields.get("priority"), "name"),
        "issue type": field(fields.get("issuetype"), "name"),
        "reporter": field(fields.get("reporter"), "displayName"),
        "parent": field(fields.get("parent"), "key"),
        "labels": fields.get("labels"),
        "subtasks": [field(each, "key") for each in entries(fields.get("subtasks"))],
        _BLOCKED_BY: [field(link["inwardIssue"], "key") for link in links if "inwardIssue" in link],
        _BLOCKS: [field(link["outwardIssue"], "key") for link in links if "outwardIssue" in link],
        "comment": [
            (field(each.get("author"), "displayName"), _markdown(each.get("body")))
            for each in map(mapping, entries(mapping(comments).get("comments")))
        ],
    }


def _backlog(rows: list[tuple[int, Record]], notices: list[str]) -> Backlog:
    quoting, items = Quoting("Jira"), dict[str, Item]()
    by_number = {field(row, "issue id"): field(row, *_KEYS) for _, row in rows if "issue id" in row}

    def keys(value: Any) -> list[str]:
        """A link may have the issue's number instead."""
        return (
            [by_number.get(name, name) for name in re.findall(r"\w+-\d+|\d+", text(value))] if value else []
        )

    for line, row in rows:
        own, title = field(row, *_KEYS), field(row, "summary")
        items[own] = Item(
            id=own,
            title=title,
            text=quoting.prompt(
                own, field(row, "reporter"), described(title, row, _SECTIONS), row["comment"]
            ),
            line=line,
            state=_state(row),
            parent=next(iter(keys(field(row, *_PARENTS))), None),
            after=keys(row.get(_BLOCKED_BY)),
            priority=PRIORITIES.get(field(row, "priority").lower(), 0),
            labels=[field(row, "issue type"), *map(text, entries(row.get("labels")))],
        )
    for _, row in rows:
        for blocked in filter(None, map(items.get, keys(row.get(_BLOCKS)))):
            blocked.after = [*blocked.after, field(row, *_KEYS)]
        for child in filter(None, map(items.get, row.get("subtasks", ()))):
            child.parent = field(row, *_KEYS)
    return Backlog(
        format="Jira", items=linked(items.values()), notices=notices + quoting.notices(), is_partial=True
    )


def _state(row: Record) -> State:
    """An export may lack the category, or have it in another language."""
    status, resolution = field(row, "status").lower(), field(row, "resolution", "resolved").lower()
    if state := _CATEGORIES.get(field(row, "status category").lower()) or _CATEGORIES.get(status):
        return state
    is_resolved = is_set(resolution) and resolution != "unresolved" and status not in ("open", "reopened")
    return "finished" if status in _ENDED or is_resolved else "open"


def _markdown(node: Any) -> str:
    """A tree in the Atlassian Document Format. Version 2 of the API has plain text instead."""
    if not isinstance(node, dict):
        return text(node)
    kind = node.get("type")
    if kind == "text":
        links = [field(mapping(mark).get("attrs"), "href") for mark in entries(node.get("marks"))]
        words = node["text"] if isinstance(node.get("text"), str) else ""
        return words + "".join(f" <{link}>" for link in links if link and link != words)
    attributes, parts = mapping(node.get("attrs")), [_markdown(each) for each in entries(node.get("content"))]
    match kind:
        case "paragraph" | "decisionItem":
            return "".join(parts)
        case "heading":
            return "## " + "".join(parts)
        case "hardBreak":
            return "\n"
        case "codeBlock":
            return f"```{field(attributes, 'language')}\n{''.join(parts)}\n```"
        case "taskItem":
            return f"[{'x' if attributes.get('state') == 'DONE' else ' '}] {''.join(parts)}"
        case "bulletList" | "orderedList" | "taskList":
            marks = (f"{count}. " if kind == "orderedList" else "- " for count in range(1, len(parts) + 1))
            return "\n".join(
                mark + part.replace("\n", "\n  ") for mark, part in zip(marks, parts, strict=True)
            )
        case "tableRow":
            return " | ".join(parts)
    gap = "\n" if kind in ("table", "listItem") else "\n\n"
    return gap.join(filter(None, [field(attributes, "text", "url", "title", "shortName", "alt"), *parts]))
