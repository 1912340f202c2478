"""Ralph's `prd.json`: user stories, each of which `passes` once it is done."""

from fanfold.backlogs.items import Backlog, Document, Item
from fanfold.backlogs.readers.records import (
    PRIORITIES,
    Record,
    described,
    entries,
    field,
    is_set,
    lacks,
    mapping,
    number,
    setting,
    text,
)

_LISTS = ("userStories", "user_stories", "stories", "features", "tasks")
_AFTER = ("dependsOn", "depends_on", "dependencies", "blockedBy")
_SECTIONS = {"description": "", "steps": "Steps", "notes": "Notes", "technicalNotes": "Technical notes"}
_SECTIONS |= dict.fromkeys(["acceptanceCriteria", "acceptance_criteria", "acceptance"], "Acceptance criteria")


def read(document: Document) -> Backlog | None:
    is_likely = '"passes"' in document.file.text or '"userStories"' in document.file.text
    values = document.plain_json.values if is_likely else []
    root = mapping(values[0]) if len(values) == 1 else {}
    stories = next((root[key] for key in _LISTS if key in root), values[0] if len(values) == 1 else None)
    if not isinstance(stories, list) or not (_LISTS[0] in root or any(map(_is_story, stories))):
        return None
    passes, ids = document.plain_json.places("passes"), document.plain_json.places("id")
    items: list[Item] = []
    for story in sorted(stories, key=_rank):
        line = (ids.get(id(story)) or passes.get(id(story)) or [0])[0]
        if not (title := field(mapping(story), "title", "name", "description")) or not line:
            raise lacks(document, story, "passes" if title else "title", items[-1].line if items else 0)
        is_done = is_set(story.get("passes", field(story, "status").lower() in ("done", "completed")))
        items.append(
            Item(
                id=field(story, "id") or title,
                title=title if "id" in story else "",
                text=described(title, story, _SECTIONS),
                line=line,
                state="finished" if is_done else "open",
                after=[field(each, "id") for key in _AFTER for each in entries(story.get(key))],
                priority=3 - round(_rank(story)),
                labels=[*map(text, entries(story.get("labels")))],
                tick=setting(document, story, "passes", "true"),
            )
        )
    # Where stories name no dependencies, Ralph's rule is that each may build on those before it.
    is_sequence = not any(key in story for story in stories for key in _AFTER)
    for before, item in zip(items, items[1:] if is_sequence else [], strict=False):
        item.after = [before.id]
    context = described(field(root, "project", "name", "projectName"), root, {"description": ""}).strip()
    return Backlog(format="Ralph", items=items, context=context, is_sequence=is_sequence)


def _is_story(story: Record) -> bool:
    """A test report has `passes` too, as a count or a list."""
    return text(mapping(story).get("passes")) in ("true", "false")


def _rank(story: Record) -> float:
    """Lower is first. ralph-tui takes a story without one as middling."""
    priority = field(mapping(story), "priority")
    return number(priority, 3 - PRIORITIES.get(priority.lower(), 0))
