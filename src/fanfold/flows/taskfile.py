"""What `fanfold run FILE` reads: a task file in YAML or JSON, or a backlog."""

import re
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar
from unicodedata import normalize

from fanfold.backlogs import Document, front_matter, reading
from fanfold.backlogs.reading import Found
from fanfold.backlogs.tasks import Only
from fanfold.core.errors import UsageError
from fanfold.core.graph import GraphError, named, prerequisites_first
from fanfold.core.options import OptionError, Options
from fanfold.core.settings import Settings
from fanfold.core.task import MAX_TASKS, Task
from fanfold.core.text import listing
from fanfold.flows.backlog_tasks import TaskFile, from_backlogs, guessed, still_open
from fanfold.formats import json_nodes
from fanfold.formats.nodes import Node, duplicate_key
from fanfold.formats.textfile import TOO_MANY, TextFile, fault
from fanfold.formats.yaml_nodes import read_yaml

TEXT_SUFFIXES = (".md", ".markdown", ".txt")
DATA_SUFFIXES = (".yaml", ".yml", *json_nodes.SUFFIXES)
Parsed = TypeVar("Parsed", bound=Options)

_TYPED = ("schema", "agents")
"""Keys whose values are arbitrary JSON, and so keep their numbers and booleans."""
_PROSE = re.compile(r"""^(?![\s#]|-\s|---|\.\.\.|%YAML|["']?[\w-]++["']?[ \t]*:(?:\s|$)).""", re.MULTILINE)
_TOP_KEY = re.compile(r"""^["']?([\w-]++)["']?[ \t]*:[ \t]*+(.?)""", re.MULTILINE)
# A `prompt` key, or a list entry that is a quoted string or a block scalar.
_YAML_ENTRY = re.compile(
    r"""^[ \t]*+(?:-[ \t]++(?:\{(?:.*?,)??[ \t]*+)?|(?<=[ \t]))["']?(?:prompt|PROMPT)["']?[ \t]*:\s"""
    r"""|^- ++(?:"[^"\n]*"|'[^'\n]*'|[|>][-+]?)[ \t]*$""",
    re.MULTILINE,
)


def read_task_file(
    path: str, finished: Container[str] = (), others: Collection[str] = (), only: Sequence[str] = ()
) -> TaskFile:
    """Read a file, a folder, or standard input for `-`. Every fault is a `UsageError` with its file and line.

    A ticked item that is among `finished` is kept: ticking it off must not remove its work.
    A task may also come after the `others`.
    """
    picks, names = Only(only), [path]
    if Path(path).is_dir():
        names = [str(each) for each in reading.lists_in(Path(path))]
        if not names and (found := reading.one_item_a_file(Path(path), picks.patterns)):
            return from_backlogs([found], picks, finished)
        if not names:
            raise fault(path, 1, "This folder holds no task list that fanfold knows. Name a file in it.")
    read = [_read(reading.open_document(name, picks.patterns, finished)) for name in names]
    formats = {each.backlog.format if isinstance(each, Found) else "" for each in read}
    if len(formats) > 1:
        raise fault(path, 1, f"This folder holds lists of several kinds. Name one: {listing(names, 10)}.")
    if isinstance(first := read[0], Found):
        options = _parse(Settings, TextFile(first.name, ""), first.backlog.options or Node({}, 1)).given()
        if options and read[1:]:
            raise fault(first.name, 1, "It sets run options, so it cannot be run with other lists. Name one.")
        return replace(
            from_backlogs([each for each in read if isinstance(each, Found)], picks, finished),
            options=options,
        )
    file, documents = first
    head, entries = _from_nodes(file, documents)
    settings, tasks = _parse(Settings, file, head), _tasks(file, entries, others)
    tasks = still_open(_picked(tasks, picks, file.name, others), file.name, finished)
    return TaskFile(tasks, settings.given(), notices=guessed(file.name, [file.encoding]))


def _read(document: Document) -> Found | tuple[TextFile, list[Node]]:
    """A backlog, or else the values of a task file in YAML or JSON."""
    file = document.file
    if not file.text.strip():
        raise file.fault(1, "The file is empty. Write a task on each line.")
    if not (backlog := reading.of_a_tool(document)):
        sniff = file.suffix not in TEXT_SUFFIXES + DATA_SUFFIXES
        if file.suffix not in TEXT_SUFFIXES and document.json is not None:
            return file, _if_own(document, document.json)
        if file.suffix in DATA_SUFFIXES or (sniff and _looks_like_yaml(file.text)):
            return file, _if_own(document, read_yaml(file))
        backlog = reading.as_plain_list(document)
    return Found(backlog, file.name, frozenset([file.encoding]))


def _if_own(document: Document, values: list[Node]) -> list[Node]:
    """Data with neither a `tasks` list nor a prompt is likely something else, which has a better refusal."""
    root = values[0].value if values else []
    entries = root if isinstance(root, list) else values
    if values[1:] or not any(
        isinstance(each.value, str)
        or {"tasks", "prompt", "branch"} & {key.strip().lower() for key in each.value if isinstance(key, str)}
        for each in entries
    ):
        from fanfold.backlogs.other_files import refuse

        refuse(document)
    return values


def _picked(tasks: list[Task], only: Only, name: str, others: Collection[str]) -> list[Task]:
    if not only.patterns:
        return tasks
    kept = {task.name: task for task in tasks if only.picks(str(task.name), *task.labels)}
    only.require_used(name, [str(task.name) for task in tasks])
    if lacking := [
        (task.name, each)
        for task in kept.values()
        for each in task.after
        if each not in kept and each not in others
    ]:
        raise UsageError("bad_option", "{} comes after {}, which --only leaves out.".format(*lacking[0]))
    return list(kept.values())


def _looks_like_yaml(text: str) -> bool:
    """A Markdown list is often valid YAML too, so this looks for syntax that only YAML has."""
    if _PROSE.search(text) or (front_matter.START.match(text) and len(front_matter.END.findall(text)) > 1):
        return bool(re.search(r"^tasks:[ \t]*$", text, re.MULTILINE) and _YAML_ENTRY.search(text))
    keys = {match[1] for match in _TOP_KEY.finditer(text) if match[1].lower() != "tasks" or match[2] in "[#"}
    names = {key.lower().replace("-", "_") for key in keys}
    with_options = "tasks" in names and not names.isdisjoint(Settings.model_fields)
    return "tasks" in keys or with_options or bool(_YAML_ENTRY.search(text))


def _from_nodes(file: TextFile, documents: list[Node]) -> tuple[Node, Iterator[Node]]:
    if len(documents) > 1:
        raise file.fault(documents[1].line, "A second document starts here. Put all tasks in one list.")
    tasks = root = documents[0] if documents else Node([], 1)
    options: dict[str, Node] = {}
    if isinstance(root.value, dict):
        keys = [key for key in root.value if key.strip().lower() == "tasks"]
        if not keys:
            found = ", ".join(list(root.value)[:10]) or "no keys"
            raise file.fault(
                root.line, f"'tasks' is missing (found {found}). Put the tasks in a 'tasks' list."
            )
        if len(keys) > 1:
            raise file.fault(root.value[keys[1]].line, duplicate_key(keys[1], root.value[keys[0]]))
        options = dict(root.value)
        tasks = options.pop(keys[0])
    if not isinstance(tasks.value, list):
        raise file.fault(
            tasks.line, "Expected a list of tasks. Write each as '- text', or in JSON as [\"text\"]."
        )
    entries = (entry for entry in tasks.value if not (entry.bare and entry.value == ""))
    return Node(options, root.line), entries


def _tasks(file: TextFile, entries: Iterable[Node], others: Collection[str]) -> list[Task]:
    tasks: list[Task] = []
    lines: list[int] = []
    for entry in entries:
        if len(tasks) == MAX_TASKS:
            raise file.fault(entry.line, TOO_MANY)
        keys = Node({"prompt": entry}, entry.line) if isinstance(entry.value, str) else entry
        tasks.append(_normalised(_parse(Task, file, keys)))
        lines.append(entry.line)
    if not tasks:
        raise file.fault(1, "There are no tasks. Add a list of them.")
    try:
        tasks = named(tasks)
        prerequisites_first(tasks, others)
    except GraphError as error:
        raise file.fault(lines[error.index], error.message) from None
    return tasks


def _normalised(task: Task) -> Task:
    """The task with its names in NFC, so that `after` matches accents that macOS stores decomposed."""
    if not task.after and (task.name or "").isascii():
        return task
    names: dict[str, Any] = {"name": normalize("NFC", task.name)} if task.name else {}
    if task.after:
        names["after"] = tuple(normalize("NFC", name) for name in task.after)
    return task.model_copy(update=names)


def _parse(kind: type[Parsed], file: TextFile, node: Node) -> Parsed:
    if not isinstance(node.value, dict):
        raise file.fault(node.line, "Expected text, or keys with values. Put text with brackets in quotes.")
    try:
        return kind.parse(
            {key: (v.typed() if key.lower() in _TYPED else v.plain()) for key, v in node.value.items()}
        )
    except OptionError as error:
        # YAML reads "- Fix this: that" as a mapping with one key.
        prose = kind is Task and len(node.value) == 1 and "prompt" not in map(str.lower, node.value)
        advice = " If this line is the text of a task, put it in quotes." if prose else ""
        raise file.fault(node.value.get(error.key, node).line, error.message + advice) from None
