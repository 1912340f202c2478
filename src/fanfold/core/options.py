"""Validation shared by tasks and settings, with errors written for the person who typed the key."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from fanfold.core.errors import UsageError


def _usable(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be empty")
    if "\0" in text:
        raise ValueError("must not hold a NUL character")
    return text


Text = Annotated[str, AfterValidator(_usable)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(lambda one: (one,) if isinstance(one, str) else one)]
Count = Annotated[int, Field(ge=0)]
Positive = Annotated[int, Field(ge=1)]
Amount = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class OptionError(UsageError):
    """A bad key or value. `key` is as it was typed, so that a file's reader can find its line."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__("bad_option", message)
        self.key = key


def suggestion(word: str, known: list[str]) -> str:
    """A hint for a `word` that is not among `known`."""
    if close := get_close_matches(word, known, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(known[:30])}{', …' if len(known) > 30 else ''}."


class Options(BaseModel):
    """An immutable set of keys that people type."""

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Build from keys in any letter case, with `-` or `_`. A value of None counts as not given."""
        typed: dict[str, str] = {}
        for key in given:
            name = cls._field(key.strip())
            if name not in cls.model_fields:
                raise OptionError(key, f"Unknown key {key!r}. {suggestion(name, list(cls.model_fields))}")
            if name in typed:
                raise OptionError(key, f"{key!r} is given twice.")
            typed[name] = key
        try:
            return cls(**{name: given[key] for name, key in typed.items() if given[key] is not None})
        except ValidationError as invalid:
            first = invalid.errors()[0]
            if not first["loc"]:
                raise OptionError(next(iter(given), ""), first["msg"].removeprefix("Value error, ")) from None
            name = str(first["loc"][0])
            if first["type"] == "missing":
                raise OptionError(name, f"{name!r} is missing.") from None
            problem = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
            raise OptionError(
                typed[name], f"{typed[name]!r} {problem}, got {first['input']!r:.60}."
            ) from None

    @classmethod
    def _field(cls, key: str) -> str:
        return key.lower().replace("-", "_")

    @classmethod
    def nested(cls, given: object) -> object:
        """`parse` for a table within other options."""
        try:
            return cls.parse(given) if isinstance(given, Mapping) else given
        except OptionError as error:
            raise ValueError(f"has a fault: {error.message.removesuffix('.')}") from None

    def given(self) -> dict[str, Any]:
        """The keys that were set, as JSON values, without the defaults."""
        return self.model_dump(mode="json", exclude_unset=True)
