"""A task file: Markdown, text, YAML or JSON."""

import re
from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar
from unicodedata import normalize

from fanfold.core.graph import GraphError, named, prerequisites_first
from fanfold.core.options import OptionError, Options
from fanfold.core.settings import Settings
from fanfold.core.task import MAX_TASKS, Task
from fanfold.formats import json_nodes
from fanfold.formats.nodes import Node, duplicate_key
from fanfold.formats.textfile import TOO_MANY, TextFile, read_text
from fanfold.formats.yaml_nodes import read_yaml

TEXT_SUFFIXES = (".md", ".markdown", ".txt")
DATA_SUFFIXES = (".yaml", ".yml", *json_nodes.SUFFIXES)
Parsed = TypeVar("Parsed", bound=Options)

_TYPED = ("schema", "agents")
"""Keys whose values are arbitrary JSON, and so keep their numbers and booleans."""
_FRONT_MATTER = re.compile(r"\s*+---[ \t]*\n(?=(?>[ \t]*+(?:#.*)?\n)*+[ \t]*[\w-]+[ \t]*:(?:\s|$))")
_FRONT_MATTER_END = re.compile(r"^(?:---|\.\.\.)[ \t]*$", re.MULTILINE)
_PROSE = re.compile(r"""^(?![\s#]|-\s|---|\.\.\.|%YAML|["']?[\w-]++["']?[ \t]*:(?:\s|$)).""", re.MULTILINE)
_TOP_KEY = re.compile(r"""^["']?([\w-]++)["']?[ \t]*:[ \t]*+(.?)""", re.MULTILINE)
# A `prompt` key, or a list entry that is a quoted string or a block scalar.
_YAML_ENTRY = re.compile(
    r"""^[ \t]*+(?:-[ \t]++(?:\{(?:.*?,)??[ \t]*+)?|(?<=[ \t]))["']?(?:prompt|PROMPT)["']?[ \t]*:\s"""
    r"""|^- ++(?:"[^"\n]*"|'[^'\n]*'|[|>][-+]?)[ \t]*$""",
    re.MULTILINE,
)


@dataclass(frozen=True, slots=True)
class TaskFile:
    """Named tasks in the order of the file, and the run options that it sets."""

    tasks: list[Task]
    options: dict[str, Any]


def read_task_file(path: str, finished: Container[str] = (), others: Collection[str] = ()) -> TaskFile:
    """Read `path`, or standard input for `-`. Every fault is a `UsageError` with its file and line.

    A ticked task whose prompt is among `finished` is kept: ticking it off must not remove its work.
    A task may also come after the `others`.
    """
    file = read_text(path)
    if not file.text.strip():
        raise file.fault(1, "The file is empty. Write a task on each line.")
    sniff = file.suffix not in TEXT_SUFFIXES + DATA_SUFFIXES
    if file.suffix in json_nodes.SUFFIXES or (sniff and json_nodes.looks_like_json(file.text)):
        options, entries = _from_nodes(file, json_nodes.read_json(file))
    elif file.suffix in DATA_SUFFIXES or (sniff and _looks_like_yaml(file.text)):
        options, entries = _from_nodes(file, read_yaml(file))
    else:
        options, entries = _from_markdown(file, finished)
    settings = _parse(Settings, file, options)
    return TaskFile(_tasks(file, entries, others), settings.given())


def _looks_like_yaml(text: str) -> bool:
    """A Markdown list is often valid YAML too, so this looks for syntax that only YAML has."""
    if _PROSE.search(text) or (_FRONT_MATTER.match(text) and len(_FRONT_MATTER_END.findall(text)) > 1):
        return bool(re.search(r"^tasks:[ \t]*$", text, re.MULTILINE) and _YAML_ENTRY.search(text))
    keys = {match[1] for match in _TOP_KEY.finditer(text) if match[1].lower() != "tasks" or match[2] in "[#"}
    names = {key.lower().replace("-", "_") for key in keys}
    with_options = "tasks" in names and not names.isdisjoint(Settings.model_fields)
    return "tasks" in keys or with_options or bool(_YAML_ENTRY.search(text))


def _from_markdown(file: TextFile, finished: Container[str]) -> tuple[Node, Iterator[Node]]:
    from fanfold.flows.markdown_tasks import read_markdown  # Its parser is slow to import.

    options = Node({}, 1)
    if start := _FRONT_MATTER.match(file.text):
        if not (end := _FRONT_MATTER_END.search(file.text, start.end())):
            raise file.fault(1, "The front matter is never closed. End it with a line of ---.")
        head = file.text[: end.start()]
        options = read_yaml(TextFile(file.name, head))[0]
        file = TextFile(file.name, "\n" * head.count("\n") + file.text[end.end() :])
    found = read_markdown(file, finished)
    return options, (
        Node({key: Node(text, line) for key, text in keys.items()}, line) for line, keys in found
    )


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
