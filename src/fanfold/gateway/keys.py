"""The kinds of value in `[gateway]` and in a posted message. OpenClaw's spellings work too."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from fanfold.core.channel import Peer, PeerKind
from fanfold.core.options import Options, Text


def _id(given: object) -> object:
    return str(given) if type(given) is int else given.strip() if isinstance(given, str) else given


def _word(given: object) -> object:
    return given.strip().lower() if isinstance(given, str) else given


Id = Annotated[Text, Field(max_length=256), BeforeValidator(_id)]
Ids = Annotated[tuple[Id, ...], BeforeValidator(lambda one: [one] if isinstance(one, str | int) else one)]
Name = Annotated[Id, AfterValidator(str.lower)]
Word = BeforeValidator(_word)
QueueMode = Literal["followup", "steer", "collect", "interrupt"]


class Keys(Options):
    """`guild_id` may be written `guildId`."""

    @classmethod
    def _field(cls, key: str) -> str:
        name = super()._field(key)
        return next((field for field in cls.model_fields if field.replace("_", "") == name), name)


class PeerKeys(Keys):
    kind: Annotated[PeerKind, BeforeValidator(lambda kind: "direct" if kind == "dm" else kind), Word]
    id: Id

    @property
    def peer(self) -> Peer:
        return Peer(self.kind, self.id)


GivenPeer = Annotated[PeerKeys, BeforeValidator(PeerKeys.nested)]
