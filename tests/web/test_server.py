import asyncio
import json
import socket

import httpx2
import pytest

from fanfold import Fleet
from fanfold.store.runs import RunFolder
from fanfold.testing import Shell
from tests.running import NATIVE, awaiting, endings, fanfold, report, run, start, task_file, until


def events(response):
    return (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))


def test_only_its_own_site_with_the_token_is_answered(repo, serve):
    name = asyncio.run(run({"a": "touch a"}))["run"]
    server = serve()
    assert server.url.startswith("http://127.0.0.1:") and len(server.token) >= 32
    port, bearer = httpx2.URL(server.url).port, {"authorization": f"Bearer {server.token}"}
    with httpx2.Client(base_url=server.url, trust_env=False) as client:
        for path in ("/", "/api/runs", f"/api/runs/{name}/events", f"/api/runs/{name}/diff", "/other"):
            for headers in ({}, {"authorization": "Bearer wrong"}, {"cookie": f"token={server.token}"}):
                refused = client.get(path, headers=headers, params={"token": server.token})
                assert refused.status_code == 401 and name not in refused.text
        assert client.post(f"/api/runs/{name}/orders", json={"command": "resume"}).status_code == 401
        for foreign in (
            {"origin": "https://site.example"},
            {"origin": f"http://127.0.0.1:{port + 1}"},
            {"origin": "null"},
            {"host": f"site.example:{port}"},
            {"host": "localhost.site.example", "origin": "http://localhost.site.example"},
        ):
            assert client.get("/api/runs", headers=bearer | foreign).status_code == 403, foreign
        tunnelled = {"host": "localhost:9000", "origin": "http://localhost:9000"}
        assert client.get("/api/runs", headers=bearer | tunnelled).json()["runs"][0]["run"] == name
        headers = client.get("/", headers=bearer).raise_for_status().headers
    assert headers["referrer-policy"] == "no-referrer" and "set-cookie" not in headers
    policy = headers["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy


def test_bad_requests_are_explained_and_a_ruined_run_hides_no_other(repo, serve, home):
    ruined, name = (asyncio.run(run({"a": "touch a"}))["run"] for _ in range(2))
    folder = home / "fanfold/runs" / ruined
    (folder / "journal.db").write_bytes(b"garbage" * 1000)
    (folder / "summary.json").write_text((folder / "summary.json").read_text().replace('"done"', '"running"'))
    api = serve().api

    def fault(response):
        return response.status_code, response.json()["error"]["code"]

    assert [each["status"] for each in api.get("runs").json()["runs"]] == ["done", "unreadable"]
    assert fault(api.get(f"runs/{ruined}/events")) == (400, "bad_journal")
    assert fault(api.get("runs/%2e%2e/diff")) == fault(api.get("runs/none/events")) == (404, "no_run")
    assert fault(api.get(f"runs/{name}/agents/%2e%2e/log")) == (404, "no_task")
    assert fault(api.get(f"runs/{name}/agents/x/log?since=-1")) == (400, "bad_request")
    orders = f"runs/{name}/orders"
    assert fault(api.post(orders, json={"command": "stop"})) == (409, "not_going")
    assert fault(api.post(orders, content=b" " * (2**20 + 1))) == (413, "too_large")
    for body in (b"\xff", b"[]", b'{"command": "send"}', b'{"command": "resume", "check": "true"}'):
        assert fault(api.post(orders, content=body)) == (400, "bad_request")
    assert fault(api.get(f"runs/{name}/diff/gone")) == (404, "no_file")
    assert fault(api.post(orders, json={"command": "send", "agent": "a", "text": "x"})) == (
        409,
        "not_listening",
    )
    assert fault(api.post(orders, json={"command": "drop", "agent": "nobody"})) == (404, "no_task")
    # The shell worker would run the prompt.
    assert fault(api.post(orders, json={"command": "add", "prompt": "touch b"})) == (400, "no_model")


@pytest.mark.thorough
def test_a_reply_claims_only_what_happened(repo, unconfined, serve, scripted):
    scripted(lambda request: "Done: it" if request.step else Shell(f"touch {request.prompt.split()[1]}"))
    name = asyncio.run(run({"a": "Make a"}, model=NATIVE, max_tokens=1))["run"]
    api = serve().api

    def order(command, **keys):
        response = api.post(f"runs/{name}/orders", json={"command": command, **keys})
        until(lambda: not RunFolder.of(name).is_live())
        return response.status_code, response.text

    assert order("add", prompt="Make b", check="true")[0] == 400
    status, text = order("resume", max_tokens=2)
    assert status == 409 and "Not resumed" in text
    assert "Added. The run cannot go on: the run has used" in order("add", prompt="Make b")[1]
    for status, text in (order("resume", max_tokens=10**6), order("retry", agent="a")):
        assert status == 200 and ("goes on" in text or "has ended: done" in text)
    assert list(endings(report("show")).values()) == ["merged", "merged"]


@pytest.mark.thorough
def test_the_stream_sends_only_what_changes_and_notices_a_dead_coordinator(repo, serve, marks, tmp_path):
    tasks = {"quick": "touch a", "next": f"{awaiting('go')}; touch b", "slow": awaiting("never")}
    api = serve().api
    with start("run", task_file(tmp_path, tasks)) as coordinator:
        try:
            (listed,) = until(lambda: [each for each in api.get("runs").json()["runs"] if each["ok"]])
            with api.stream("GET", f"runs/{listed['run']}/events") as response:
                news = events(response)
                assert [agent["name"] for agent in next(news)["agents"]] == list(tasks)
                (marks / "go").touch()
                for changes in news:
                    assert "spend" not in changes and "quick" not in [
                        each["name"] for each in changes["agents"]
                    ]
                    if any(each["merge"] for each in changes["agents"]):
                        break
                coordinator.kill()
                last = next(changes for changes in news if changes["fresh"])
        finally:
            coordinator.kill()
    assert last["run"]["status"] == "stopped" and "died" in last["run"]["reason"]
    assert [agent["tone"] for agent in last["agents"]] == ["ok", "ok", "halted"]


@pytest.mark.thorough
def test_a_given_token_is_not_printed_nor_handed_to_a_resumed_run(repo, serve, marks, tmp_path, monkeypatch):
    task = 'test -e "$MARKS/go" && test -z "$FANFOLD_TOKEN" && touch a'
    name = report("run", task_file(tmp_path, {"a": task}, retries=0), code=1)["run"]
    (marks / "go").touch()
    monkeypatch.setenv("FANFOLD_TOKEN", "a-token-of-the-users-own\n")
    server = serve()
    assert not server.token
    server.api.headers["authorization"] = "Bearer a-token-of-the-users-own"
    server.api.post(f"runs/{name}/orders", json={"command": "resume"}).raise_for_status()
    until(lambda: server.api.get("runs").json()["runs"][0]["status"] != "running")
    assert endings(report("show")) == {"a": "merged"}


def test_a_port_in_use_is_explained():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --host or --port" in fanfold("serve", "--port", taken.getsockname()[1], code=2).stderr


@pytest.mark.thorough
async def test_a_task_is_approved_while_its_run_is_going(repo, marks, serve):
    api = serve().api
    async with Fleet(worker="shell", gate=True, read_only=True) as fleet:
        fleet.spawn(awaiting("go"), name="other")
        blocked = await fleet.agent("echo 'drop the production database'", name="risky")
        order = {"command": "approve", "agent": blocked.id}
        reply = await asyncio.to_thread(api.post, f"runs/{fleet.report()['run']}/orders", json=order)
        refused = await asyncio.to_thread(
            api.post, f"runs/{fleet.report()['run']}/orders", json=order | {"command": "send", "text": "x"}
        )
        (marks / "go").touch()
    assert refused.status_code == 409 and "no model to read" in refused.text
    assert blocked.status == "blocked" and reply.json() == {"text": "Approved. The run has started on it."}
    assert endings(fleet.report())["risky"] == "done"
