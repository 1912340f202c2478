"""The commands that the page may post to a run."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from fanfold.core.errors import UsageError
from fanfold.core.text import one_line
from fanfold.core.values import Json
from fanfold.runs.client import RunClient


class _Command(BaseModel, extra="forbid"):
    pass


class _Stop(_Command):
    command: Literal["stop"]
    agent: str | None = None


class _Pause(_Command):
    command: Literal["pause"]


class _Send(_Command):
    command: Literal["send"]
    agent: str
    text: str = Field(pattern=r"\S")


class _Approve(_Command):
    command: Literal["approve"]
    agent: str


class _Resume(_Command):
    """Only limits may change. Other options, such as `check`, would let the page run any command."""

    command: Literal["resume"]
    budget: float | None = Field(None, gt=0, allow_inf_nan=False)
    max_tokens: int | None = Field(None, gt=0)
    max_agents: int | None = Field(None, gt=0)


_Any = _Stop | _Pause | _Send | _Approve | _Resume
_COMMANDS: TypeAdapter[_Any] = TypeAdapter(Annotated[_Any, Field(discriminator="command")])


def run_command(client: RunClient, body: bytes) -> Json:
    """Blocks until the run has accepted the command. Returns the body of the response."""
    try:
        command = _COMMANDS.validate_json(body)
    except ValidationError as error:
        fault = error.errors()[0]
        where = fault["loc"][-1] if fault["loc"] else "order"
        raise UsageError("bad_request", one_line(f"{where}: {fault['msg']}.")) from None
    match command:
        case _Stop():
            client.stop(command.agent)
        case _Pause():
            client.pause()
        case _Send():
            client.send(command.agent, command.text)
        case _Approve():
            if (approval := client.approve(command.agent)) != "resumed":
                return {"started": approval == "started"}
        case _Resume():
            client.resume(command.model_dump(exclude={"command"}, exclude_none=True))
    return {}
