"""The guard as a pure function: nothing here opens a socket."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanfold.tools.web_addresses import host_of, may_connect


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.1.1", "100.64.0.1"),
        *("192.0.0.9", "198.18.0.1", "224.0.0.1", "255.255.255.255", "::", "::1", "fe80::1%eth0", "fd00::1"),
        *(
            "fec0::1",
            "ff0e::1",
            "::ffff:10.0.0.1",
            "::127.0.0.1",
            "64:ff9b::7f00:1",
            "2002:7f00:1::",
            "2001::1",
        ),
        *("127.1", "0x7f000001", "2130706433", "0177.0.0.1", "a name"),
    ],
)
def test_what_is_not_public_is_refused(address):
    assert not may_connect("site.example", address, [])


@pytest.mark.parametrize(
    "address", ["11.0.0.1", "172.32.0.1", "2600::1", "::ffff:11.0.0.1", "64:ff9b::b00:1"]
)
def test_a_public_address_is_allowed(address):
    assert may_connect("site.example", address, [])


@given(st.ip_addresses(v=4) | st.ip_addresses(network="10.0.0.0/8"))
def test_every_spelling_of_an_address_is_one_host(address):
    octal = ".".join(f"0{byte:o}" for byte in address.packed)
    for host in (int(address), hex(int(address)), octal, f"{address}.", f"[::ffff:{address}]"):
        assert host_of(f"http://{host}:8/") == str(address)


def test_the_user_may_allow_a_name_an_address_or_a_network():
    allowed = ["Wiki.example", "10.0.0.1", "192.168.0.0/16", "[::1]"]
    assert may_connect("wiki.example", "10.9.9.9", allowed)
    assert all(may_connect("a.example", each, allowed) for each in ("10.0.0.1", "192.168.3.4", "::1"))
    assert not may_connect("a.wiki.example", "10.0.0.2", allowed)


@pytest.mark.parametrize(
    "url",
    ["file:///a", "site.example", "http:///a", "http://a@b/", "http://a\\b/", "http://%61/", "http://[a/"],
)
def test_a_url_without_one_clear_host_is_refused(url):
    with pytest.raises(ValueError):
        host_of(url)
