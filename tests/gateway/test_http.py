import asyncio
import json
import signal
import sqlite3
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx2
import pytest

from fanfold.gateway.gateway import store_path
from fanfold.store.runs import list_runs
from fanfold.testing import Hang
from tests.running import NATIVE, fanfold, until


def message(text="hi", who="u1", **more):
    return {"channel": "slack", "peer": {"kind": "direct", "id": who}, "text": text, **more}


def configure(repo, text=""):
    (repo / "fanfold.toml").write_text(f"model = '{NATIVE}'\n[gateway]\n{text}")


def events(server, **params):
    with server.v1.stream("GET", "events", params=params) as stream:
        yield from (json.loads(line[6:]) for line in stream.iter_lines() if line.startswith("data: "))


def test_bad_requests_are_refused_with_their_cause_and_the_server_goes_on(repo, scripted, serve):
    scripted(lambda request: Hang() if request.last == "hang" else f"re {request.last}")
    configure(
        repo,
        "rate_limit = 5\nbindings = [{agent = 'reviewer', match = {channel = 'discord', guildId = '123'}}]",
    )
    server = serve()
    post = server.v1.post
    assert post("messages", json=message(), headers={"authorization": "Bearer wrong"}).status_code == 401
    assert server.v1.get("events", headers={"authorization": ""}).status_code == 401
    assert post("messages", json=message("x" * 2**20)).status_code == 413
    for body, cause in [
        (b'{"channel": "slack",\n "peer": }', "line 2 column 10"),
        (b"\xff\xfe", "UTF-8"),
        (b"[" * 100_000, "recursion"),
        (b"[]", "JSON object"),
        (json.dumps(message(" ")), "'text' must not be empty"),
        (json.dumps(message("\ud800")), "not JSON"),
        (json.dumps(message(guild="1")), "guild_id"),
        (json.dumps(message(peer={"kind": "room", "id": 1})), "'direct', 'group' or 'channel'"),
    ]:
        refused = post("messages", content=body)
        assert (refused.status_code, cause in refused.json()["error"]["message"]) == (400, True), refused.text
    flood = [post("messages", json=message(who="loud")) for _ in range(8)]
    assert [each.status_code for each in flood] == [202] * 5 + [429] * 3
    assert 0 < int(flood[-1].headers["retry-after"]) <= 12

    asked = message(channel="discord", guildId=123, id="m1")
    session = "agent:reviewer:discord:direct:u1"
    assert post("messages?wait=true", json=asked).json() == {
        "agent": "reviewer",
        "session": session,
        "reply": "re hi",
    }
    stream = events(server, since=0, session=session)
    assert [(next(stream)["type"]), next(stream)["text"]] == ["message", "re hi"]
    post("messages", json=asked | {"id": "m2", "text": "hang"})
    assert next(stream)["id"] == "m2"
    assert "Another `fanfold serve`" in fanfold("serve", "--port", 0, code=2).stderr

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(post, "messages?wait=true", json=asked | {"id": "m3"})
        assert next(stream)["id"] == "m3"
        server.send_signal(signal.SIGTERM)
        assert (waiting.result().status_code, server.wait()) == (503, 0)


def test_what_cannot_work_is_refused_before_any_message_is_accepted(repo, scripted):
    scripted(lambda request: "")
    configure(repo, "bindings = [{agent = 'reviwer', match = {channel = 'x'}}]")
    assert "Did you mean 'reviewer'" in fanfold("serve", "--port", 0, code=2).stderr
    configure(repo, "daily_budget = 5")
    assert "No price is known" in fanfold("serve", "--port", 0, "--model", "openai-chat:own", code=2).stderr


@pytest.mark.thorough
def test_a_thousand_messages_survive_three_kills(repo, scripted, serve):
    async def script(request):
        await asyncio.sleep(0.002)
        return f"re {request.last}"

    def stored(query):
        with closing(sqlite3.connect(store_path(repo))) as database:
            return database.execute(query).fetchall()

    def talk(who):
        """As a chat service does, it sends a message again until that is acknowledged."""
        for number in range(10):
            while True:
                try:
                    sent = message(f"{who}-{number}", who, id=number)
                    assert servers[-1].v1.post("messages", json=sent).status_code == 202
                    break
                except httpx2.TransportError:
                    until(lambda: servers[-1].returncode is None)

    model = scripted(script)
    configure(repo)
    servers, finished, acknowledged = [serve()], [], []
    with ThreadPoolExecutor(4) as pool:
        talks = [pool.submit(talk, f"u{n}") for n in range(100)]
        for calls in (20, 400, 800):
            until(lambda calls=calls: len(model.requests) >= calls)
            servers[-1].kill()
            servers[-1].wait()
            # Finished: its reply had reached the session's memory, whether or not it had been sent.
            replies = stored("SELECT record ->> 'text' FROM memory WHERE record ->> 'native' = 'reply'")
            finished.append((len(model.requests), {text for (text,) in replies}))
            acknowledged += stored("SELECT count(*) FROM messages")[0]
            servers.append(serve())
        [each.result() for each in talks]
    answered = defaultdict(list)
    for count, event in enumerate((e for e in events(servers[-1], since=0) if e["type"] == "reply"), 1):
        answered[event["to"]["peer"]["id"]].append(event["text"])
        if count == 1_000:
            break
    assert answered == {f"u{n}": [f"re u{n}-{number}" for number in range(10)] for n in range(100)}
    for calls, done in finished:
        assert done and not done & {f"re {request.last}" for request in model.requests[calls:]}
    repeats = Counter(request.last for request in model.requests).total() - 1_000
    assert repeats <= 3 * 4  # Only calls in flight.
    assert not [summary for _, summary in list_runs() if summary["needs"]]
    print(f"stored at each kill: {acknowledged}; calls made again: {repeats}")
