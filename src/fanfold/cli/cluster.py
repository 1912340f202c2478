import asyncio
from typing import Annotated

from cyclopts import Parameter

from fanfold.cli.output import say
from fanfold.core.errors import UsageError


def command(*, port: int = 7233, nodes: int = 2, jobs: Annotated[int, Parameter(alias="-j")] = 4) -> None:
    """
    Parameters
    ----------
    port
        The server's port, or 0 for any that is free. Default: 7233.
    nodes
        How many nodes. Default: 2.
    jobs
        How many agents work on each at once. Default: 4.
    """
    from fanfold.cluster import require_extra

    require_extra()
    from fanfold.cluster.local_cluster import serve

    if min(nodes, jobs) < 1:
        raise UsageError("bad_option", "--nodes and -j are 1 or more.")
    asyncio.run(serve(port, nodes, jobs, say))
