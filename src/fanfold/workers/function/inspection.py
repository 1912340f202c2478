"""Identifying and validating a Python callable without calling it. Both read source files."""

import ast
import hashlib
import inspect
import pickle
import re
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePath
from types import CodeType
from typing import Any

from fanfold.core.errors import UsageError
from fanfold.isolation import forkserver_process
from fanfold.workers.function.job import Function

_DEPTH = 12
_GUARD = 'if __name__ == "__main__":'


def name_of(function: Function) -> str:
    return str(_definition(function).__qualname__)


def identity(function: Function) -> str:
    """An id that is stable across processes until the function's source or partial arguments change.

    It leaves out what the function calls, and the state of its closure or object, which a run tends to
    change.
    """
    digest = hashlib.sha256(_describe(function, _DEPTH).encode(errors="replace")).hexdigest()
    return f"{_definition(function).__module__}.{name_of(function)}:{digest[:16]}"


def check_function(function: Function, level: str) -> None:
    """Raise `UsageError` unless `function` can be a worker under the isolation named `level`."""
    if forkserver_process.importing:
        raise _refusal(f"Importing the worker's module starts a run. Start it under `{_GUARD}`.")
    if not callable(function):
        raise _refusal(f"A worker is a name or a function, not {type(function).__name__}.")
    name = name_of(function)
    if level not in ("task", "thread", "process"):
        raise _refusal(f"The function {name} needs the isolation task, thread or process, not {level}.")
    try:
        with suppress(ValueError):  # Some built-ins have no signature.
            inspect.signature(function, follow_wrapped=False).bind(None)
    except TypeError as error:
        raise _refusal(f"The function {name} must take one argument, a Job: {error}.") from None
    bare = _unwrap_partial(function)
    if level == "task" and not any(map(inspect.iscoroutinefunction, (bare, type(bare).__call__))):
        raise _refusal(
            f"The function {name} is not async, so under the isolation task it would block the whole run. "
            "Use the isolation thread, or make it async."
        )
    if level == "process" and (obstacle := _why_unpicklable(function)):
        raise _refusal(
            f"The function {name} cannot be sent to another process: {obstacle}, or use the isolation thread."
        )


def _refusal(message: str) -> UsageError:
    return UsageError("bad_worker", message)


def _unwrap_partial(function: Any) -> Any:
    return _unwrap_partial(function.func) if isinstance(function, partial) else function


def _definition(function: Any) -> Any:
    """The function or class whose source says what `function` does."""
    bare = _unwrap_partial(function)
    return bare if hasattr(bare, "__qualname__") else type(bare)


def _why_unpicklable(function: Function) -> str | None:
    definition = _definition(function)
    if "<" in definition.__qualname__:
        return "it is a lambda or is defined in another function. Define it at the top level of a module"
    try:
        pickle.dumps(function)
    except Exception as error:
        return f"{error}. Give it only arguments that can be pickled"
    if definition.__module__ != "__main__":
        return None
    script = Path(getattr(sys.modules["__main__"], "__file__", ""))
    if not script.is_file():
        return "it is defined in no file. Put it in a module"
    guards = [
        node
        for node in ast.parse(script.read_bytes()).body
        if isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)
    ]
    if not guards:
        return f"importing {script.name} there would run all of it again. Start the run under `{_GUARD}`"
    code = getattr(inspect.unwrap(definition), "__code__", None)
    if code and any(node.lineno <= code.co_firstlineno <= (node.end_lineno or 0) for node in guards):
        return f"it is defined under `{_GUARD}`. Move it above that line"
    return None


def _describe(value: Any, depth: int) -> str:
    """Text for `value` with no address in it, and no order that depends on this process's hash seed."""
    if isinstance(value, str | bytes | int | float | PurePath | None):
        return repr(value)
    if not depth:
        return type(value).__qualname__
    inner = partial(_describe, depth=depth - 1)
    if isinstance(value, partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, list | tuple):
        return f"[{','.join(map(inner, value))}]"
    if isinstance(value, dict | set | frozenset):
        return f"{{{','.join(sorted(map(inner, value.items() if isinstance(value, dict) else value)))}}}"
    if isinstance(value, CodeType):
        return inner([value.co_code, value.co_consts, value.co_names])
    if callable(value):
        definition = _definition(value)
        # The source of a lambda is its whole line, which it may share with others.
        if "<lambda>" not in definition.__qualname__:
            with suppress(OSError, TypeError):
                return inspect.getsource(definition)
        return inner([definition.__qualname__, getattr(definition, "__code__", None)])
    if fields := getattr(value, "__dataclass_fields__", None) or getattr(value, "__pydantic_fields__", None):
        return inner([type(value).__qualname__, {name: getattr(value, name, None) for name in fields}])
    return re.sub(r"0x[0-9a-f]+", "", repr(value))
