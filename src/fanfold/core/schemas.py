"""Typed results: a JSON Schema or a Python type, and finding a value that fits it in an answer."""

import json
import math
import re
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from fanfold.core.final_answer import without_reasoning
from fanfold.core.text import one_line
from fanfold.core.values import Json

_OPENING = re.compile(r"""[{\[]|(?P<fence>^[ \t]*+```(?:json)?[ \t]*+\n\s*+(?=["\dtfn-]))""", re.MULTILINE)
_FENCE_END = re.compile(r"\n[ \t]*+```")
_MEANT_AS_JSON = re.compile(r"""\{\s*+["']|\[\s*+["{\[]|\[\s*+[\d.-]++\s*+,""")
_CITES = re.compile(
    r"\b(?:says|said|reads|wrote|claims|contains|example|e\.g\.|such as|(?:answer|reply|respond) with)"
    r"[\s:,`*]*+(?:json\s*+)?\Z",
    re.IGNORECASE,
)
_GOES_ON = re.compile(r"[`*]*+,? (?:but|which|and|or|if|would|is|was|in|from|to)\b")
_MAX_TRIES = 200
_MAX_FAULTS = 10


class MisfitError(ValueError):
    """The message says what is wrong, in words for the agent."""


def check_schema(schema: Any) -> Any:
    """Return `schema`, or raise `ValueError` if no answer could be checked against it."""
    if schema is None:
        return None
    if isinstance(schema, str | bool | int | float | list):
        raise ValueError("should be a JSON Schema, as keys with values, or a pydantic model")
    try:
        text = json.dumps(as_json_schema(schema), allow_nan=False)
    except (PydanticUserError, TypeError):
        raise ValueError("should be a JSON Schema or a type that pydantic can describe") from None
    if isinstance(schema, dict):
        _validator(text)
    return schema


def as_json_schema(schema: Any) -> Json | None:
    return schema if isinstance(schema, dict | None) else _described(schema)


def typed(schema: Any, value: Any) -> Any:
    """A value that fits, as an instance of the schema's type if it has one."""
    return value if isinstance(schema, dict) else _adapter(schema).validate_json(json.dumps(value))


def value_in(answer: str, schema: Any) -> Any:
    """The one JSON value that is the answer. Models like to fence it, or to say a few words around it.

    Raises `MisfitError` rather than guess, since a verdict may rest on it.
    """
    fitting: list[Any] = []
    fault = None
    for value in _candidates(answer):
        if not (faults := _faults(schema, value)):
            fitting.append(value)
            fault = None
        elif not fitting or type(value) is type(fitting[-1]):  # Then what fitted was only a draft.
            fault = "; ".join(one_line(each, 300) for each in faults)
    if fault or not fitting:
        raise MisfitError(fault or "it holds no JSON of its own, outside reasoning and quotations")
    if any(value != fitting[0] for value in fitting):
        raise MisfitError("it holds several JSON values that differ, and must hold just one")
    return fitting[0]


def _finite(text: str) -> float:
    """JSON has neither NaN nor infinity, which is also how Python reads 1e999."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _candidates(answer: str) -> list[Any]:
    """The whole answer if it is JSON. Else its outermost values, without reasoning or quotations."""
    decoder = json.JSONDecoder(parse_constant=_finite, parse_float=_finite)
    with suppress(ValueError, RecursionError):
        return [decoder.decode(answer)]
    answer = without_reasoning(answer)
    with suppress(ValueError, RecursionError):
        return [decoder.decode(answer)]
    found: list[Any] = []
    at = 0
    for _ in range(_MAX_TRIES):
        if not (opening := _OPENING.search(answer, at)):
            return found
        start = opening.end() if opening["fence"] else opening.start()
        try:
            value, at = decoder.raw_decode(answer, start)
        except json.JSONDecodeError as broken:
            at = max(broken.pos, opening.end())  # Skip valid fragments inside a broken value.
            if _MEANT_AS_JSON.match(answer, start):
                found.clear()  # What came before it was only a draft.
                if not (closing := _FENCE_END.search(answer, at)):
                    return []
                at = closing.end()
            continue
        except (ValueError, RecursionError):
            return []
        if opening["fence"] and not _FENCE_END.match(answer, at):
            continue
        if not _is_quoted(answer[max(start - 300, 0) : start], answer[at : at + 100]):
            found.append(value)
    raise MisfitError("it holds too much besides its JSON")


def _is_quoted(before: str, after: str) -> bool:
    """Whether the words around a value show it to be someone else's, an example, or part of a sentence."""
    earlier, _, line = before.rpartition("\n")
    return bool(
        (line.lstrip().startswith(">") and (earlier or after))
        or (before.endswith(('"', "'", "“")) and after.startswith(('"', "'", "”")))
        or _CITES.search(before)
        or (line.strip("`* ") and _GOES_ON.match(after))
    )


def _faults(schema: Any, value: Any) -> list[str]:
    if isinstance(schema, dict):
        errors = islice(_validator(json.dumps(schema)).iter_errors(value), _MAX_FAULTS)
        try:
            return [f"{error.json_path}: {error.message}" for error in errors]
        except RecursionError:
            return ["$: it is nested too deeply to check, or the schema refers to itself without end"]
        except OverflowError:
            return ["$: a number is too large to check"]
    try:
        typed(schema, value)
    except ValidationError as invalid:
        return [f"{'.'.join(map(str, ['$', *e['loc']]))}: {e['msg']}" for e in invalid.errors()[:_MAX_FAULTS]]
    return []


@lru_cache(maxsize=256)
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


@lru_cache(maxsize=256)
def _described(kind: Any) -> Json:
    return _adapter(kind).json_schema()


@lru_cache(maxsize=256)
def _validator(text: str) -> Any:
    import jsonschema
    import referencing
    from referencing.jsonschema import DRAFT202012

    schema = json.loads(text)
    if not isinstance(schema.get("$schema", ""), str):
        raise ValueError("should have a URL as its $schema")
    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(
            f"is not a valid JSON Schema at {error.json_path}: {one_line(error.message)}"
        ) from None
    registry: referencing.Registry[Any] = referencing.Registry()  # An empty one fetches nothing.
    root = referencing.Resource.from_contents(schema, default_specification=DRAFT202012)
    _check_references(root, registry.resolver_with_root(root))
    return kind(schema, registry=registry)


def _check_references(part: Any, resolver: Any) -> None:
    """Check references now: the validator follows one only when an answer needs it, after the agent
    has run.
    """
    from referencing.exceptions import Unresolvable

    for key in ("$ref", "$dynamicRef"):
        if isinstance(part.contents, dict) and isinstance(target := part.contents.get(key), str):
            try:
                found = resolver.lookup(target).contents
            except (Unresolvable, ValueError, TypeError):
                found = None
            if not isinstance(found, dict | bool):
                raise ValueError(f"refers to {one_line(target)}, but must hold all its own parts")
    for inner in part.subresources():
        _check_references(inner, resolver.in_subresource(inner))
