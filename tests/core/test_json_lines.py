"""The framing and the errors that fanfold's own sockets share."""

import socket

import pytest

from fanfold.core.errors import FanfoldError, UsageError
from fanfold.core.json_lines import Connection, decode, encode, error_in, error_reply


def test_a_message_is_one_line_and_keeps_a_file_name_that_is_not_utf8():
    message = {"text": "é\n\u2028\udcff"}
    assert encode(message).count(b"\n") == 1 and decode(encode(message)) == message
    assert decode(encode(message, escape=False)) == {"text": "é\n\u2028?"}


@pytest.mark.parametrize(
    "line", [b"", b"{}", b"{\n", b"[]\n", b"\xff\n", pytest.param(b"[" * 10**5 + b"\n", id="deep")]
)
def test_a_partial_or_malformed_line_is_no_message(line):
    assert decode(line) is None


@pytest.mark.parametrize("kind", [FanfoldError, UsageError])
def test_an_error_keeps_its_kind_code_and_message(kind):
    error = error_in(decode(encode(error_reply(kind("code", "Message.")))))
    assert (type(error), error.code, error.message) == (kind, "code", "Message.")
    assert error_in({"text": "fine"}) is None


def test_a_connection_tells_a_timeout_from_a_peer_that_has_gone():
    ours, theirs = socket.socketpair()
    with Connection(ours) as connection:
        with theirs:
            theirs.sendall(b'{"a": 1}\n{"b"')
            assert [connection.receive(0), connection.receive(0)] == [{"a": 1}, {}]
            theirs.sendall(b": 2}\n{")
        assert [connection.receive(), connection.receive()] == [{"b": 2}, None]
        connection.send({"to": "nobody"})
