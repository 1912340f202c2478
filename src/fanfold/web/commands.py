"""What the page may ask of a run."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from fanfold.core.errors import FanfoldError, UsageError
from fanfold.core.text import one_line
from fanfold.core.values import Json
from fanfold.runs import background
from fanfold.store import control
from fanfold.web.run_view import RunView


class _Order(BaseModel, extra="forbid"):
    pass


class _Stop(_Order):
    command: Literal["stop"]
    agent: str | None = None


class _Pause(_Order):
    command: Literal["pause"]


class _Send(_Order):
    command: Literal["send"]
    agent: str
    text: str = Field(pattern=r"\S")


class _Approve(_Order):
    command: Literal["approve"]
    agent: str


class _Resume(_Order):
    """It takes new limits, and no option that names a command to run."""

    command: Literal["resume"]
    budget: float | None = Field(None, gt=0, allow_inf_nan=False)
    max_tokens: int | None = Field(None, gt=0)
    max_agents: int | None = Field(None, gt=0)


_Any = _Stop | _Pause | _Send | _Approve | _Resume
_ORDERS: TypeAdapter[_Any] = TypeAdapter(Annotated[_Any, Field(discriminator="command")])


def pass_on(view: RunView, body: bytes) -> Json:
    """The run's reply. Blocks until it has taken the order."""
    try:
        order = _ORDERS.validate_json(body)
    except ValidationError as error:
        fault = error.errors()[0]
        where = fault["loc"][-1] if fault["loc"] else "order"
        raise UsageError("bad_request", one_line(f"{where}: {fault['msg']}.")) from None
    request = order.model_dump(exclude_none=True)
    if isinstance(order, _Resume):
        del request["command"]
        background.resume(view.folder, request)
    elif (reply := control.reply_to(view.folder, request)) is not None:
        return reply
    elif isinstance(order, _Approve):
        background.resume(view.folder, approve=[view.agent(order.agent).name])
    else:
        raise FanfoldError("not_going", f"Run {view.folder.run} is not going.")
    return {}
