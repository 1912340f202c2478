import asyncio
from pathlib import Path

from fanfold.cli.flags import RunFlags
from fanfold.core.errors import UsageError


def command(*, flags: RunFlags | None = None) -> None:
    from fanfold.core.settings import Settings
    from fanfold.fleet.plugins import load
    from fanfold.flows.config import read_settings
    from fanfold.mcp.server import serve

    flags, folder = flags or RunFlags(), Path.cwd()
    if flags.pr:
        raise UsageError(
            "bad_usage", "A host may not push. To propose its run yourself: fanfold resume RUN --pr"
        )
    # Read once: the host can write to the project's settings file.
    options = Settings.parse(read_settings(folder, flags.given())).given()
    if flags.arg or flags.json or options.get("dry_run"):
        raise UsageError("bad_usage", "fanfold mcp takes none of --arg, --json and --dry-run.")
    options.pop("arg", None)
    if "isolation" in options:
        load("isolation", options["isolation"])  # Or only the host would hear of a mistake.
    asyncio.run(serve(options, folder))
