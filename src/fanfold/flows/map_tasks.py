"""`fanfold map`: one task for each item, from a prompt with placeholders."""

import re
from collections.abc import Sequence
from difflib import get_close_matches

from fanfold.core.errors import UsageError
from fanfold.core.names import Namer, slug
from fanfold.core.options import OptionError
from fanfold.core.task import MAX_TASKS, Task
from fanfold.flows.map_items import ITEM, Item, Items, read_items
from fanfold.formats.csv_table import column_key
from fanfold.formats.textfile import MAX_CHARS, TOO_LONG, TOO_MANY, fault

# `${name}` is the shell's and `{{name}}` a template's.
_BRACES = re.compile(r"(?<!\$)(?!(?<=\{)\{[^{}\n]*+\}\})\{([^{}\n]++)\}")
_NAME = re.compile(r"\w(?:[\w -]*\w)?")


def map_tasks(prompt: str, items: Sequence[str], source: str | None, *, quote: bool) -> list[Task]:
    return [task for task, _ in map_items(prompt, items, source, quote=quote)]


def map_items(
    prompt: str, items: Sequence[str], source: str | None, *, quote: bool
) -> list[tuple[Task, dict[str, str]]]:
    """Named tasks, each with its values, for `items` and then the file `source`. `quote` is for commands."""
    Task.parse({"prompt": prompt})
    braces = [(match, column_key(match[1])) for match in _BRACES.finditer(prompt)]
    given = [Item(number, text, {ITEM: text}) for number, text in enumerate(items, 1)]
    lists = [Items("", 0, {ITEM: ITEM}, given)] if given else []
    if source is not None:
        lists.append(read_items(source, {key for _, key in braces}))
    if not lists:
        raise UsageError("no_items", "There are no items. List them after the prompt, or give --from FILE.")

    holes = _placeholders(braces, lists[-1])
    edges = [0, *(edge for match, _ in holes for edge in match.span()), len(prompt)]
    pieces = [prompt[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    quotes = None
    if quote:
        from fanfold.tools.shell_quoting import quoted, surrounding_quotes  # Loads tree-sitter.

        quotes = surrounding_quotes(pieces, [match[0] for match, _ in holes])

    tasks: list[tuple[Task, dict[str, str]]] = []
    namer, size = Namer(), 0
    for origin, item in ((each, row) for each in lists for row in each.rows):
        if len(tasks) == MAX_TASKS:
            raise _fault(origin, item.line, TOO_MANY)
        if not origin.source and not item.label.strip():
            raise _fault(origin, item.line, "It is empty. Leave it out.")
        parts = [pieces[0]]
        for index, (match, key) in enumerate(holes):
            if key not in item.values:
                raise _fault(origin, item.line, f"This item has no value for {match[0]}. Give it one.")
            parts += (
                quoted(item.values[key], quotes[index]) if quotes else item.values[key],
                pieces[index + 1],
            )
            if (size := size + len(parts[-1]) + len(parts[-2])) + len(pieces[0]) * len(tasks) > MAX_CHARS:
                raise _fault(origin, item.line, TOO_LONG)
        try:
            task = Task.parse({"prompt": "".join(parts), "name": namer.unique(slug(item.label, words=5))})
        except OptionError as error:
            raise _fault(origin, item.line, f"{error.message} Change this item.") from None
        tasks.append((task, {key: item.values[key] for _, key in holes}))
    return tasks


def _placeholders(braces: list[tuple[re.Match[str], str]], items: Items) -> list[tuple[re.Match[str], str]]:
    """The braces that name a column. Other braces stay as text, unless they misspell a column."""
    names = [f"{{{name}}}" for name in items.columns.values()]
    choices = f"Choose from: {', '.join(names[:30])}{', …' if len(names) > 30 else ''}."
    if ITEM not in items.columns and any(key == ITEM for _, key in braces):
        problem = f"This line is read as a header, and has no column 'item'. {choices}"
        raise _fault(items, items.line, f"{problem} To take each line as an item, use --from - < FILE.")
    for match, key in braces:
        if key in items.columns or not _NAME.fullmatch(match[1]):
            continue
        if close := get_close_matches(key, items.columns, n=1, cutoff=0.75):
            problem = f"{match[0]} in the prompt is no column. Did you mean {{{items.columns[close[0]]}}}?"
            advice = f"To keep it as text, write {{ {match[1]} }}."
            raise _fault(items, items.line, f"{problem} {choices} {advice}")
    if holes := [(match, key) for match, key in braces if key in items.columns]:
        return holes
    raise _fault(items, items.line, f"The prompt has no placeholder, so all tasks would be alike. {choices}")


def _fault(items: Items, line: int, message: str) -> UsageError:
    if items.source:
        return fault(items.source, line, message)
    return UsageError("bad_item", f"Item {line}: {message}") if line else UsageError("bad_prompt", message)
