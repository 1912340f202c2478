"""A backlog's open items as tasks."""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import translate
from pathlib import Path

from fanfold.backlogs.grouping import Group, Grouping
from fanfold.backlogs.items import Item
from fanfold.backlogs.reading import Found
from fanfold.backlogs.ticking import reference
from fanfold.core.errors import UsageError
from fanfold.core.names import Namer, slug
from fanfold.core.options import OptionError, suggestion
from fanfold.core.task import MAX_TASKS, Task
from fanfold.core.text import fenced, one_line
from fanfold.formats.prompts import Prompts
from fanfold.formats.textfile import MAX_CHARS, TOO_LONG, TOO_MANY, read_text

_prompt = Prompts(__file__)
_SPEC_CHARS = 40_000


class Only:
    """The patterns of --only, in any letter case. With none, everything is picked."""

    def __init__(self, patterns: Sequence[str] = ()) -> None:
        self.patterns = [part.strip() for each in patterns for part in each.split(",") if part.strip()]
        self._matchers = {each: re.compile(translate(_plain(each))) for each in self.patterns}
        self.unused = dict.fromkeys(self.patterns)

    def picks(self, *words: str) -> bool:
        plain = [_plain(word) for word in words]
        found = [
            pattern
            for pattern, matcher in self._matchers.items()
            if _plain(pattern) in plain or any(map(matcher.match, plain))
        ]
        for pattern in found:
            self.unused.pop(pattern, None)
        return bool(found)

    def require_used(self, name: str, words: Sequence[str]) -> None:
        """`words` are those that a pattern could have matched in the list `name`."""
        for pattern in self.unused:
            hint = suggestion(pattern, list(dict.fromkeys(words)))
            raise UsageError(
                "bad_option", one_line(f"--only {pattern!r} matches nothing in {name}. {hint}", 1_000)
            )


def _plain(word: str) -> str:
    return word.casefold().removeprefix("#")


class TaskMaker:
    """It serves all the backlogs of one folder, so that their tasks' names differ."""

    def __init__(
        self, only: Only, finished: Container[str], tracked: Mapping[Path, tuple[str, bool]]
    ) -> None:
        """`finished` holds the prompts and `reference`s of what the run has done, which stays if ticked.

        `tracked` has each file's path in the repository, and whether it is unmodified.
        """
        self._only, self._finished, self._tracked = only, finished, tracked
        self._namer, self._size, self._count = Namer(), 0, 0
        self.notices: list[str] = []
        self.items = 0
        """How many are in the tasks."""

    def tasks(self, found: Found, label: str = "") -> list[Task]:
        """`label` sets it apart from the folder's other backlogs."""
        backlog, grouping = found.backlog, Grouping(found.backlog, found.name)

        def is_wanted(item: Item) -> bool:
            is_due = item.state == "open" or (item.state != "heading" and self._was_done(item))
            if not self._only.patterns:
                return is_due
            picked = [
                self._only.picks(each.id, _name(each), label, *each.labels) for each in grouping.lineage(item)
            ]
            return (is_due and any(picked)) or (item.state == "deferred" and self._only.picks(item.id))

        groups = grouping.groups(is_wanted)
        self.notices += [*backlog.notices, *grouping.notices]
        self._count += len(groups)
        if self._count > MAX_TASKS:
            raise grouping.fault(groups[-1].items[0], TOO_MANY)
        shared = [] if backlog.is_own else [_prompt("backlog", format=backlog.format)]
        shared += [*self._spec(backlog.beside), backlog.context]
        leads = {group.key: grouping.by_id.get(group.key, group.items[0]) for group in groups}
        names = {
            key: self._namer.unique(f"{label}-" * bool(label) + _name(lead)) for key, lead in leads.items()
        }
        place = {key: index for index, key in enumerate(leads)}
        tasks = []
        for group in groups:
            keys = self._keys(found, grouping, group, shared)
            after = [names[key] for key in sorted(group.after, key=place.__getitem__)]
            try:
                tasks.append(Task.parse({"name": names[group.key], "after": after or None, **keys}))
            except OptionError as error:
                raise grouping.fault(group.items[0], error.message) from None
        return tasks

    def _was_done(self, item: Item) -> bool:
        return reference("", item) in self._finished or item.text in self._finished

    def _keys(self, found: Found, grouping: Grouping, group: Group, shared: list[str]) -> dict[str, object]:
        items, is_own = group.items, found.backlog.is_own
        above = {each.id: each for item in items for each in reversed(list(grouping.lineage(item)))}
        lead, texts = grouping.by_id.get(group.key), [item.text for item in items]
        background = [each.context for each in above.values()]
        if lead and not any(lead is item for item in items):
            (texts if lead.state == "heading" else background).insert(0, lead.text)
        context = "\n\n".join(dict.fromkeys(filter(None, [*shared, *background])))
        self._size += len(context)
        if self._size > MAX_CHARS:
            raise grouping.fault(items[0], TOO_LONG)
        self.items += len(items)
        return {
            "prompt": ("\n" if is_own else "\n\n").join(filter(None, texts)),
            "context": context or None,
            "owns": list(dict.fromkeys(path for item in items for path in item.paths)) or None,
            "priority": max(item.priority for item in items) or None,
            "closes": [self._reference(found, item) for item in items if item.url or item.tick or not is_own]
            or None,
            "needs_model": not is_own or None,
        }

    def _reference(self, found: Found, item: Item) -> str:
        path, is_unmodified = self._tracked.get(Path(item.file or found.name), ("", False))
        return item.url or reference(path if is_unmodified and item.tick else "", item)

    def _spec(self, files: Sequence[Path]) -> Iterator[str]:
        """An agent's tree has the files that are tracked. It is given the text of the others."""
        if paths := [self._tracked[file][0] for file in files if file in self._tracked]:
            yield _prompt("spec", paths)
        room = _SPEC_CHARS
        for file in (file for file in files if file not in self._tracked):
            with suppress(UsageError):
                text = read_text(str(file)).text
                if len(text) > room:
                    self.notices.append(
                        f"Agents get only a part of {file}, or none. Commit it, and they read it all."
                    )
                if room > 0:
                    yield f"From its spec, {file.name}:\n{fenced(text[:room])}"
                room -= len(text)


def _name(item: Item) -> str:
    return item.name or slug(item.title if item.state == "heading" else f"{item.id} {item.title}", words=5)
