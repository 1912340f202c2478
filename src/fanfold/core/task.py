"""A task: what to do."""

import re
import warnings
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PlainSerializer, model_validator

from fanfold.core.options import Amount, Count, Options, Positive, Text, Texts
from fanfold.core.schemas import as_json_schema, check_schema

MAX_TASKS = 100_000
_FENCED = re.compile(r"^(`{3,}+).*?(?:^\1$|\Z)", re.MULTILINE | re.DOTALL)


# pydantic's models have a deprecated method named `schema`, which the key of that name hides.
warnings.filterwarnings("ignore", 'Field name "schema" in "Task" shadows', UserWarning)


class Task(Options):
    """A prompt and its options. An option left unset comes from the run."""

    prompt: Text
    name: Annotated[Text, Field(max_length=200)] | None = None
    context: str = ""
    branch: Text | None = None
    after: Texts = ()
    owns: Texts = ()
    closes: Texts = ()
    needs_model: bool = False
    check: Text | None = None
    edits_tests: bool | None = None
    role: Text | None = None
    worker: Text | None = None
    model: Text | None = None
    isolation: Text | None = None
    labels: Texts = ()
    read_only: bool | None = None
    land: bool = True
    schema: Annotated[Any, AfterValidator(check_schema), PlainSerializer(as_json_schema)] = None
    timeout: Amount | None = None
    max_turns: Positive | None = None
    retries: Count | None = None
    repairs: Count | None = None
    priority: int = 0
    budget: Amount | None = None
    max_tokens: Positive | None = None

    @model_validator(mode="before")
    @classmethod
    def _for_branch(cls, keys: Any) -> Any:
        """Work that exists already needs no prompt."""
        if not (isinstance(keys, dict) and keys.get("branch")):
            return keys
        return {"prompt": f"Merge the branch {keys['branch']}.", **keys}


def vouched_words(prompt: str, needs_model: bool) -> str:
    """What a tracker's task has in fences is strangers' text. It chooses no route, and reaches no sibling."""
    return _FENCED.sub("", prompt) if needs_model else prompt
