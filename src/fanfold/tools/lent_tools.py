"""Tools that the run lends to an agent, whatever its worker, and carries out in the coordinator."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from pydantic import BaseModel

from fanfold.core.errors import UsageError
from fanfold.core.model import ToolSpec
from fanfold.core.values import Json
from fanfold.tools.tool import Arguments, ToolError, checked, spec_of


class ToolSet(ABC):
    def __init__(self, descriptions: Mapping[type[BaseModel], str]) -> None:
        """A tool is named after the model of its arguments."""
        self._descriptions = descriptions
        self._models = {model.__name__: model for model in descriptions}

    @property
    def specs(self) -> list[ToolSpec]:
        return [spec_of(model.__name__, text, model) for model, text in self._descriptions.items()]

    def has(self, tool: str) -> bool:
        return tool in self._models

    async def call(self, tool: str, arguments: Json) -> str:
        if not self.has(tool):
            raise UsageError("no_tool", f"There is no tool {tool!r}.")
        return await self.run(parse_arguments(tool, self._models[tool], arguments))

    @abstractmethod
    async def run(self, call: BaseModel) -> str:
        """The result is for the model, and so is the message of a `FanfoldError`."""


def parse_arguments(tool: str, model: type[Arguments], arguments: Json) -> Arguments:
    try:
        return checked(tool, model, arguments)
    except ToolError as error:
        raise UsageError("bad_arguments", str(error)) from None
