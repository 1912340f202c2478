"""Which hosts and addresses `WebFetch` may reach. Nothing here does I/O."""

import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

URL_CHARS = 8_000

_NAT64 = ip_network("64:ff9b::/96")
_UNICAST = ip_network("2000::/3")
# What `is_global` says of these depends on Python's version.
_SPECIAL = tuple(map(ip_network, ("192.0.0.0/24", "192.88.99.0/24", "2001::/23", "2002::/16", "3fff::/20")))


def host_of(url: str) -> str:
    """The URL's normalised host. Raises `ValueError`, also for a URL whose host depends on the parser."""
    from yarl import URL

    if len(url) > URL_CHARS:
        raise ValueError(f"the URL has more than {URL_CHARS:,} characters")
    if not (start := re.match(r"https?://([^/?#]+)", url.strip(), re.IGNORECASE)):
        raise ValueError("the URL must start with http:// or https:// and a host")
    if re.search(r"[\\@%\s\0-\x1f]", start[1]):
        raise ValueError("the URL's host must come without a user name, spaces or escapes")
    host = (URL(url.strip()).raw_host or "").rstrip(".")
    if not re.fullmatch(r"[\w.:-]+", host, re.ASCII):
        raise ValueError("the URL has no valid host")
    return str(literal(host) or host.lower())


def literal(host: str) -> IPv4Address | IPv6Address | None:
    """The address that `host` spells, be it as `127.1`, `0x7f000001` or `::ffff:127.0.0.1`."""
    with suppress(ValueError):
        address = ip_address(host)
        return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address
    with suppress(OSError, ValueError):
        return IPv4Address(socket.inet_aton(host))
    return None


def may_connect(host: str, address: str, allowed: Sequence[str]) -> bool:
    """Whether `address`, which `host` led to, is public or among the `allowed` names and networks."""
    if (found := literal(address)) is None:
        return False
    for entry in allowed:
        with suppress(ValueError):
            if found in ip_network(entry.strip("[]"), strict=False):
                return True
        if entry.lower().rstrip(".") == host:
            return True
    if found in _NAT64:
        found = IPv4Address(found.packed[-4:])
    if found.is_multicast or any(found in network for network in _SPECIAL):
        return False
    return found.is_global and (found.version == 4 or found in _UNICAST)
