import asyncio
from contextlib import AsyncExitStack
from pathlib import Path

from fanfold.cli.flags import RunFlags
from fanfold.cli.output import log_to_stderr, say
from fanfold.cli.view.rows import state_text
from fanfold.core.errors import UsageError

_OFF = "This server is only a dashboard. Add a [gateway] table to fanfold.toml, and start it again."


def command(*, host: str = "127.0.0.1", port: int | None = None, flags: RunFlags | None = None) -> int:
    """
    Parameters
    ----------
    host
        The address to listen on. Default: 127.0.0.1, which only this machine can reach.
    port
        The port, or 0 for any that is free. Default: 7365 if it is free.
    """
    flags = flags or RunFlags()
    if flags.arg or flags.json or flags.detach or flags.dry_run:
        raise UsageError("bad_usage", "fanfold serve takes none of --arg, --json, --detach and --dry-run.")
    return asyncio.run(_serve(host, port, flags))


async def _serve(host: str, port: int | None, flags: RunFlags) -> int:
    from fanfold.core.secrets import Redactor
    from fanfold.flows.config import read_gateway, read_settings
    from fanfold.gateway.config import Config
    from fanfold.gateway.gateway import Gateway, open_gateway
    from fanfold.gateway.trust import gateway_requests
    from fanfold.trust.record import Trust
    from fanfold.web.server import Server

    folder, redact, lines = Path.cwd(), Redactor(), list[str]()
    config = read_gateway(folder, Config)
    options = read_settings(folder, flags.given() | {"dry_run": False})
    Trust(folder).require(gateway_requests(folder, config, flags.given()))
    options.pop("arg", None)
    wanted = bool(config or flags.given())
    log_to_stderr()
    async with AsyncExitStack() as stack:
        server = stack.enter_context(Server(host, port))
        gateway: Gateway | UsageError = UsageError("no_gateway", _OFF)
        try:
            if wanted or options.keys() & {"worker", "model"}:
                opening = open_gateway(
                    folder, config or Config(), options, pr=flags.pr, redact=redact, say=lines.append
                )
                gateway = await stack.enter_async_context(opening)
                lines.insert(0, f"Gateway: POST {server.url}v1/messages")
        except UsageError as error:
            if wanted:
                raise
            # The dashboard still works: it needs neither a key nor the gateway's lock.
            gateway, lines = error, [f"No gateway: {error}"]
        for line in [*server.greeting, *lines]:
            say(line)
        return await server.serve(gateway, state_text)
