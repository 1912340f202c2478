"""`reduce`: many answers become one, through a tree of agents."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from inspect import isawaitable
from typing import Any

from pydantic_core import to_json

from fanfold.core.codes import Code
from fanfold.core.errors import FanfoldError, UsageError
from fanfold.core.task import Task
from fanfold.core.text import listing, one_line, plural, size
from fanfold.core.values import Reason, Receipt
from fanfold.fleet import Fleet, Handle, coordinator_of, current
from fanfold.flows.workflow import parallel
from fanfold.formats.prompts import Prompts
from fanfold.roles import DEFAULT_ROLE

_prompt = Prompts(__file__)
REQUEST_BYTES = 48_000
_LABEL_BYTES = 400
_LEAST_ROOM = 2_000
_FAILED_NAMES_BYTES = 600


@dataclass(frozen=True, slots=True)
class Reduced:
    """`failed` names the inputs that `text` does not cover. With a `reason`, there is no answer at all."""

    text: str = ""
    value: Any = None
    failed: tuple[str, ...] = ()
    reason: Reason | None = None

    @property
    def ok(self) -> bool:
        return self.reason is None


@dataclass(frozen=True, slots=True)
class Part:
    """A text, and the names of the inputs that it stands for."""

    text: str
    names: tuple[str, ...]
    combined: bool = False

    def __str__(self) -> str:
        names = listing([one_line(name, 25) for name in self.names])
        label = f"combined from {len(self.names):,} answers" if self.combined else f"from {names}"
        return f"<answer {label}>\n{self.text}\n</answer>\n"


async def reduce(
    prompt: str, answers: Iterable[object], /, *, max_bytes: int | None = None, **keys: Any
) -> Reduced:
    """Combine `answers`, which are receipts, texts or JSON values. No prompt is longer than `max_bytes`.

    `keys` are those of a task. A `schema` is for the last agent alone.
    """
    fleet = current()
    run = coordinator_of(fleet).run
    keys = {"role": DEFAULT_ROLE, **keys, "read_only": True}
    room = room_for(prompt, max_bytes or min(REQUEST_BYTES, run.settings.context_window or REQUEST_BYTES))
    texts, failed = await _texts(fleet, answers)
    if run.resolve({**keys, "prompt": prompt, "name": "-"}, "reduce").worker == "shell":
        # A command has no context to overflow, and may count duplicates, so it gets every answer.
        given = shlex.quote("".join(text.removesuffix("\n") + "\n" for _, text in texts if text))
        return await _final_answer(fleet, f"printf %s {given} | (\n{prompt}\n)", keys, failed)
    batches = groups(distinct(texts), room)
    while len(batches) > 1:
        requests = [
            _prompt("reduce_part", task=prompt, most=room // 3, answers=_joined(batch)) for batch in batches
        ]
        handles = [_spawn(fleet, request, keys | {"schema": None}) for request in requests]
        parts = []
        for batch, receipt in zip(batches, await parallel(handle.wait() for handle in handles), strict=True):
            names = tuple(dict.fromkeys(name for part in batch for name in part.names))
            if receipt.status in ("paused", "stopped"):
                return Reduced(failed=tuple(failed), reason=receipt.reason)
            if not receipt.ok:
                failed |= dict.fromkeys(names)
                continue
            text = await _output(fleet, receipt)
            if (kept := shortened(text, room)) != text and size(text) > size(kept):
                run.notify_once(f"{receipt.name}'s answer was too long to combine, and was cut.")
            parts.append(Part(kept, names, combined=True))
        batches = groups(parts, room)
    if not batches:
        return Reduced(failed=tuple(failed), reason=Reason(Code.NO_ANSWERS, "there is no answer to combine"))
    named = listing(list(failed), 20).encode()[:_FAILED_NAMES_BYTES].decode(errors="ignore")
    missing = (
        f"{plural(len(failed), 'more input')} failed. Say that they are missing: {named}" if failed else ""
    )
    return await _final_answer(
        fleet, _prompt("reduce", task=prompt, answers=_joined(batches[0]), missing=missing), keys, failed
    )


async def reduce_all(prompt: str) -> str | None:
    """For --reduce: wait for the run's tasks, and combine their answers."""
    coordinator = coordinator_of(current())
    ids = [coordinator.tasks.ids[str(task.name)] for task in coordinator.tasks.initial]
    receipts = await parallel(Handle(coordinator, agent).wait() for agent in ids)
    if any(receipt.status in ("paused", "blocked") for receipt in receipts):
        return None  # Reducing a part now would be paid for again.
    reduced = await reduce(prompt, receipts)
    if reduced.reason:
        raise FanfoldError("reduce_failed", f"The answers were not reduced: {reduced.reason.message}")
    missing = f"\n\nNot included, because they failed: {', '.join(reduced.failed)}" if reduced.failed else ""
    return reduced.text + missing


def room_for(prompt: str, max_bytes: int = REQUEST_BYTES) -> int:
    """The bytes that one request has for answers."""
    overhead = max(
        size(
            _prompt(name, task=prompt, answers="", most=max_bytes, missing=" " * (_FAILED_NAMES_BYTES + 100))
        )
        for name in ("reduce", "reduce_part")
    )
    if max_bytes - overhead < _LEAST_ROOM:
        raise UsageError(
            "bad_prompt", f"The prompt to reduce with leaves no room for answers in {max_bytes:,} bytes."
        )
    return max_bytes - overhead


async def _texts(fleet: Fleet, answers: Iterable[object]) -> tuple[list[tuple[str, str]], dict[str, None]]:
    texts, failed = [], dict[str, None]()
    if isinstance(answers, str):
        raise UsageError("bad_answers", "reduce takes a list of answers, not one text.")
    for number, answer in enumerate(answers, 1):
        if isinstance(answer, Handle) or isawaitable(answer):
            raise UsageError("bad_answers", "reduce takes results. Wait for them first, as with parallel().")
        if not isinstance(answer, Receipt):
            text = answer if isinstance(answer, str) else to_json(answer, fallback=str).decode()
            texts.append((f"input {number}", text.replace("\0", "")))
        elif answer.ok:
            texts.append((answer.name, await _output(fleet, answer)))
        else:
            failed[answer.name] = None
    return texts, failed


async def _output(fleet: Fleet, receipt: Receipt) -> str:
    return (await fleet.read(str(receipt.output))).replace("\0", "")


async def _final_answer(fleet: Fleet, prompt: str, keys: dict[str, Any], failed: Iterable[str]) -> Reduced:
    receipt = await _spawn(fleet, prompt, keys).wait()
    if not receipt.ok:
        return Reduced(failed=tuple(failed), reason=receipt.reason)
    return Reduced((await _output(fleet, receipt)).strip(), receipt.value, tuple(failed))


def _spawn(fleet: Fleet, prompt: str, keys: dict[str, Any]) -> Handle:
    coordinator = coordinator_of(fleet)
    name = coordinator.tasks.name(Task(prompt=keys.get("name", "reduce"))).name
    spec = coordinator.run.resolve({**keys, "prompt": prompt, "name": name}, "reduce")
    return Handle(coordinator, coordinator.start(spec).state.id)


def _joined(batch: list[Part]) -> str:
    return "".join(map(str, batch))


def distinct(answers: Iterable[tuple[str, str]]) -> list[Part]:
    """One part for each distinct text in pairs of name and text. Spacing does not count."""
    found: dict[str, tuple[str, list[str]]] = {}
    for name, text in answers:
        found.setdefault(" ".join(text.split()), (text.strip(), []))[1].append(name)
    return [Part(text, tuple(names)) for text, names in found.values() if text]


def groups(parts: Sequence[Part], room: int) -> list[list[Part]]:
    """Pack `parts`, in order, into groups of at most `room` bytes. A part that is too long is split."""
    packed: list[list[Part]] = []
    left = 0
    for part in parts:
        for text in _pieces(part.text, room):
            piece = Part(text, part.names, part.combined)
            if (needed := size(str(piece))) > left:
                packed.append([])
                left = room
            packed[-1].append(piece)
            left -= needed
    return packed


def shortened(text: str, room: int) -> str:
    """A combined answer, cut so that two always fit in `room`. Each round then halves what is left."""
    return next(_pieces(text, room // 2), "")


def _pieces(text: str, room: int) -> Iterator[str]:
    """Split at the end of a line where there is one. `</answer>` is escaped, so a text cannot end its tag."""
    data, most = text.replace("</answer>", "<\\/answer>").encode(errors="replace"), room - _LABEL_BYTES
    start = 0
    while start < len(data):
        piece = data[start : start + most].decode(errors="ignore")
        if start + most < len(data) and (end := piece.rfind("\n")) > len(piece) // 2:
            piece = piece[: end + 1]
        start += size(piece)
        yield piece
