"""Discord's messages, in the gateway's terms. Importing this module imports the SDK."""

import re

import discord

from fanfold.core.channel import Inbound, Peer


def from_person(message: discord.Message) -> bool:
    return message.type in (discord.MessageType.default, discord.MessageType.reply) and not (
        message.author.bot or message.author.system or message.webhook_id
    )


def inbound(message: discord.Message, place: object, bot: int, account: str) -> Inbound | None:
    """None if it has no text. `place` is the channel or thread that it is in, and `bot` our own user id."""
    # Discord gives a bot a role of the same name, and people pick either from the list.
    role = message.guild.self_role if message.guild else None
    names = f"<@!?{bot}> ?" + (f"|<@&{role.id}> ?" if role else "")
    text, mentions = re.subn(names, "", message.content)
    if not (text := text.strip()):
        return None
    author = message.author
    direct = isinstance(place, discord.DMChannel)
    quoted = message.reference.resolved if message.reference else None
    guild = message.guild.id if message.guild else getattr(message.channel, "guild_id", None)
    roles = author.roles if isinstance(author, discord.Member) else []
    return Inbound(
        channel="discord",
        account=account,
        id=str(message.id),
        peer=Peer("direct", str(author.id)) if direct else Peer("channel", str(message.channel.id)),
        parent_peer=Peer("channel", str(place.parent_id)) if isinstance(place, discord.Thread) else None,
        sender=str(author.id),
        sender_name=author.display_name,
        text=text,
        guild=str(guild) if guild else None,
        roles=tuple(str(role.id) for role in roles if not role.is_default()),
        addressed=direct or mentions > 0 or (isinstance(quoted, discord.Message) and quoted.author.id == bot),
    )
