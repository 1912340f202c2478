"""The body of `POST /v1/messages`."""

from pydantic_core import from_json

from fanfold.core.channel import DEFAULT_ACCOUNT, Inbound
from fanfold.core.errors import UsageError
from fanfold.core.options import Text
from fanfold.gateway.config import GivenPeer, Id, Ids, Keys, Name


class HttpMessage(Keys):
    channel: Name
    peer: GivenPeer
    text: Text
    id: Id | None = None
    account_id: Name = DEFAULT_ACCOUNT
    parent_peer: GivenPeer | None = None
    thread_id: Id | None = None
    guild_id: Id | None = None
    roles: Ids = ()
    team_id: Id | None = None
    sender: Id | None = None

    def inbound(self, default_id: str = "") -> Inbound:
        return Inbound(
            channel=self.channel,
            id=self.id or default_id,
            peer=self.peer.peer,
            sender=self.sender or self.peer.id,
            text=self.text,
            account=self.account_id,
            thread=self.thread_id,
            parent_peer=self.parent_peer.peer if self.parent_peer else None,
            guild=self.guild_id,
            roles=self.roles,
            team=self.team_id,
        )


def parse_message(body: bytes, default_id: str) -> Inbound:
    try:
        given = from_json(body.decode("utf-8-sig"))
    except ValueError as error:
        raise UsageError("bad_json", f"The body is not JSON in UTF-8: {error}.") from None
    if not isinstance(given, dict):
        raise UsageError("bad_request", "The body must be a JSON object with channel, peer and text.")
    return HttpMessage.parse(given).inbound(default_id)
