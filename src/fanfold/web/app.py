"""Putting the application together."""

import math
from collections.abc import Collection

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount

from fanfold.core.errors import FanfoldError, UsageError
from fanfold.gateway.limits import LimitError
from fanfold.web.dashboard_routes import DashboardRoutes
from fanfold.web.gateway_routes import GatewayRoutes
from fanfold.web.http import BearerAuth, SameOrigin, error_response
from fanfold.web.run_view import StateText

_STATUS = {
    "no_run": 404,
    "no_task": 404,
    "not_going": 409,
    "not_blocked": 409,
    "run_is_live": 409,
    "gateway_is_live": 409,
    "no_gateway": 409,
    "too_large": 413,
}


def application(token: str, names: Collection[str], words: StateText, messages: GatewayRoutes) -> Starlette:
    """`names` are those that it answers to, besides loopback's and its own addresses."""
    routes = [*DashboardRoutes(words).routes(), *messages.routes()]
    return Starlette(
        routes=[Mount("", routes=routes, middleware=[Middleware(BearerAuth, token)])],
        middleware=[Middleware(SameOrigin, names)],
        exception_handlers={FanfoldError: _explain, OSError: _explain},
    )


async def _explain(_: Request, error: Exception) -> Response:
    if not isinstance(error, FanfoldError):
        return error_response(500, "system", str(error))
    if isinstance(error, LimitError):
        refused = error_response(429, error.code, error.message)
        refused.headers["retry-after"] = str(math.ceil(error.retry_after))
        return refused
    status = _STATUS.get(error.code, 400 if isinstance(error, UsageError) else 500)
    return error_response(status, error.code, error.message)
