"""Typed results: a JSON Schema or a Python type, and finding a value that fits it in an answer."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from fanfold.core.text import one_line
from fanfold.core.values import Json

_FENCED = re.compile(r"^[ \t]*```[\w ]*\n(.*?)\n[ \t]*```", re.MULTILINE | re.DOTALL)
_OPENING = re.compile(r"[{\[]")
_MAX_TRIES = 50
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
    """The JSON value in `answer` that fits. Models like to fence it, or to say a few words first."""
    first: str | None = None
    for value in _candidates(answer):
        if not (faults := _faults(schema, value)):
            return value
        first = first or "; ".join(one_line(fault, 300) for fault in faults)
    raise MisfitError(first or "it holds no JSON")


def _finite(text: str) -> float:
    """JSON has neither NaN nor infinity, which is also how Python reads 1e999."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _candidates(answer: str) -> Iterator[Any]:
    """The whole answer if it is JSON. Else its fenced blocks, then its outermost values, each last first."""
    decoder = json.JSONDecoder(parse_constant=_finite, parse_float=_finite)
    with suppress(ValueError, RecursionError):
        yield decoder.decode(answer)
        return
    for block in reversed([*islice(_FENCED.finditer(answer), _MAX_TRIES)]):
        with suppress(ValueError, RecursionError):
            yield decoder.decode(block[1])
    found, at = [], 0
    for _ in range(_MAX_TRIES):
        if not (opening := _OPENING.search(answer, at)):
            break
        try:
            value, at = decoder.raw_decode(answer, opening.start())
            found.append(value)
        except json.JSONDecodeError as broken:
            at = max(broken.pos, opening.end())  # Skip valid fragments inside a broken value.
            if answer[opening.end() : at].strip():
                found.clear()
                break
        except (ValueError, RecursionError):
            break
    yield from reversed(found)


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
