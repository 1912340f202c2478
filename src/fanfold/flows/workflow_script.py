"""A workflow: a Python script with an `async def main(args)`."""

import asyncio
import hashlib
import inspect
import json
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from fanfold.core.errors import FanfoldError, UsageError
from fanfold.core.options import OptionError, suggestion
from fanfold.core.settings import Settings
from fanfold.fleet import RunContext, coordinator_of, current
from fanfold.flows.workflow_code import allow_imports
from fanfold.flows.workflow_interrupt import Interrupted, interruptible
from fanfold.flows.workflow_lookup import BUILT_IN

_PACKAGE = Path(__file__).parents[1]


class Arguments(dict[str, Any]):
    """A workflow's --arg values. It records which keys the script reads."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        super().__init__(given)
        self.accessed: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.accessed.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None, /) -> Any:
        self.accessed.add(key)
        return super().get(key, default)

    def __missing__(self, key: str) -> Any:
        raise UsageError("missing_argument", f"This workflow needs --arg {key}=VALUE.")


@dataclass(frozen=True, slots=True)
class Script:
    path: Path
    text: bytes
    main: Callable[..., Awaitable[Any]]
    options: dict[str, Any]

    def digest(self, arguments: Mapping[str, Any]) -> str:
        return hashlib.sha256(self.text + json.dumps(arguments, sort_keys=True).encode()).hexdigest()

    async def run(self, arguments: Mapping[str, Any]) -> Any:
        """Whatever it raises becomes a `FanfoldError` that says where."""
        given, task = Arguments(arguments), asyncio.current_task()
        if self.path.parent == BUILT_IN:  # Each reads all its arguments before it first waits.
            asyncio.get_running_loop().call_soon(_warn_unused, given, coordinator_of(current()).run)
        try:
            with interruptible(self.path, _PACKAGE):
                return await self.main(*([given] if inspect.signature(self.main).parameters else []))
        except Interrupted:
            return await asyncio.Future()  # The event loop got the signal too, and will cancel this.
        except asyncio.CancelledError as error:
            if task and task.cancelling():
                raise
            raise FanfoldError("workflow_failed", _described(error, self.path)) from None
        except FanfoldError as error:
            if self.path.parent == BUILT_IN or not (frames := _own_frames(error, self.path)):
                raise
            where = f"{self.path.name}:{frames[-1].lineno}"
            kind = UsageError if isinstance(error, UsageError) else FanfoldError
            raise kind(error.code, f"{where}: {error.message}") from None
        except (Exception, SystemExit) as error:
            raise FanfoldError("workflow_failed", _described(error, self.path)) from None


def _warn_unused(given: Arguments, run: RunContext) -> None:
    for key in given.keys() - given.accessed:
        run.notify_once(f"This workflow has no --arg {key}. {suggestion(key, sorted(given.accessed))}")


def load(path: Path, modules: Iterable[str] | None = None) -> Script:
    """Run the script's top level, as an import would. It may import only `modules` from its folder."""
    text = path.read_bytes()
    name = path.stem if "." not in path.stem and path.parent != BUILT_IN else "__workflow__"
    name = "__workflow__" if name in sys.modules or name in sys.stdlib_module_names else name
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    sys.dont_write_bytecode = True  # Leave no __pycache__ in the user's checkout.
    sys.path.append(str(path.parent))
    if modules is not None:
        allow_imports(path.parent, modules)
    try:
        exec(compile(text, str(path), "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise UsageError("bad_workflow", _described(error, path)) from None
    main, options = vars(module).get("main"), vars(module).get("options", {})
    if not inspect.iscoroutinefunction(main):
        raise UsageError("bad_workflow", f"{path} has no `async def main(args)`, so it is no workflow.")
    if not isinstance(options, dict) or not all(isinstance(key, str) for key in options):
        raise UsageError("bad_workflow", f"{path}: `options` must be a dict of run options.")
    function = {"worker": options["worker"]} if callable(options.get("worker")) else {}
    try:
        checked = Settings.parse(options | dict.fromkeys(function)).given()
        return Script(path, text, main, checked | function)
    except OptionError as error:
        raise UsageError("bad_workflow", f"{path}: options: {error.message}") from None


def _own_frames(error: BaseException, path: Path) -> list[traceback.FrameSummary]:
    return [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]


def _described(error: BaseException, path: Path) -> str:
    """The error first, since a summary shows only the first lines. Then the frames that are the user's."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename == str(path) or not Path(frame.filename).is_relative_to(_PACKAGE)
    ]
    lines = [*traceback.format_exception_only(error), *traceback.format_list(frames[-4:])]
    return f"{path.name} raised {''.join(lines).strip()}"[:4_000]
