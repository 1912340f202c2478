import asyncio
from functools import partial
from pathlib import Path

from fanfold.cli.flags import RunFlags
from fanfold.core.errors import UsageError


def command(*, flags: RunFlags | None = None) -> None:
    from fanfold.core.settings import Settings
    from fanfold.executor.plugins import load
    from fanfold.flows.config import overlay, read_layers, trusted_options
    from fanfold.mcp.server import serve

    flags, folder = flags or RunFlags(), Path.cwd()
    if flags.pr:
        raise UsageError(
            "bad_usage", "A host may not push. To propose its run yourself: fanfold resume RUN --pr"
        )
    # Read once: the host can write to the project's settings file.
    layers = read_layers(folder)
    options = Settings.parse(overlay(*(layer.options for layer in layers), flags.given())).given()
    if flags.arg or flags.json or options.get("dry_run"):
        raise UsageError("bad_usage", "fanfold mcp takes none of --arg, --json and --dry-run.")
    options.pop("arg", None)
    if "isolation" in options:
        load("isolation", options["isolation"])  # Fail now, where the user sees it.
    # Trust is checked in each call: hosts show a tool's error, but seldom why a server did not start.
    asyncio.run(serve(options, folder, partial(trusted_options, folder, layers, flags.given())))
