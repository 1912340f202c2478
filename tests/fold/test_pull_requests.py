"""`--pr`, with a bare repository as the remote and the real `gh` talking to a stand-in on a Unix socket."""

import json
import tempfile
import threading
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingUnixStreamServer

import pytest

from tests.repos import commit, git
from tests.running import fanfold, report, require, run, task_file

URL = "https://github.localhost/acme/shop"


class Hub(BaseHTTPRequestHandler):
    def do_POST(self):
        asked, pulls = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server.pulls
        query, given = asked["query"], asked.get("variables") or {}
        repository = {
            "id": "R",
            "name": "shop",
            "owner": {"login": "acme"},
            "defaultBranchRef": {"name": "main"},
        }
        if self.server.down and "mutation" in query:
            reply = {"errors": [{"message": "The hub is down"}]}
        elif "createPullRequest" in query:
            number = len(pulls) + 1
            pulls.append({**given["input"], "id": f"P{number}", "url": f"{URL}/pull/{number}"})
            reply = {
                "data": {"createPullRequest": {"pullRequest": {key: pulls[-1][key] for key in ("id", "url")}}}
            }
        elif "updatePullRequest" in query:
            pulls[int(given["input"]["pullRequestId"][1:]) - 1] |= given["input"]
            reply = {"data": {"updatePullRequest": {}}}
        elif "pullRequests(" in query:
            found = [pull for pull in pulls if pull["headRefName"] in given.values()]
            reply = {"data": {"repository": {"pullRequests": {"nodes": found}}}}
        elif "projectItems" in query:
            reply = {"data": {}}
        elif "pullRequest(" in query:
            reply = {"data": {"repository": {"pullRequest": pulls[0]}}}
        else:
            reply = {"data": {"repository": repository}}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(repo, tmp_path, monkeypatch):
    require("gh")
    git(tmp_path, "clone", "-q", "--bare", repo, "remote.git")
    git(repo, "remote", "add", "origin", tmp_path / "remote.git")
    git(repo, "remote", "add", "known-to-gh", URL)
    with tempfile.TemporaryDirectory() as folder, ThreadingUnixStreamServer(f"{folder}/hub", Hub) as server:
        (tmp_path / "config.yml").write_text(f"http_unix_socket: {folder}/hub\n")
        variables = {"GH_CONFIG_DIR": str(tmp_path), "GH_HOST": "github.localhost", "GH_REPO": URL}
        for name, value in (variables | dict.fromkeys(["GH_TOKEN", "GH_ENTERPRISE_TOKEN"], "dummy")).items():
            monkeypatch.setenv(name, value)
        server.pulls, server.down, server.remote = [], False, tmp_path / "remote.git"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.thorough
def test_only_the_flag_pushes_and_the_body_holds_the_evidence_as_text(repo, hub, tmp_path):
    tasks = {"a": "touch a; printf '```\\n@someone closes #1'", "b": "exit 3"}
    file = task_file(tmp_path, tasks, check="test -e README.md")
    report("run", file, code=1)
    assert git(hub.remote, "branch", "--format=%(refname:short)") == "main" and not hub.pulls
    result = report("run", "--pr", file, code=1)
    (pull,) = hub.pulls
    assert result["pull_requests"] == [pull["url"]]
    assert (pull["headRefName"], pull["baseRefName"]) == (result["branch"], "main")
    assert (
        git(hub.remote, "rev-parse", result["branch"]) in pull["body"] and "test -e README.md" in pull["body"]
    )
    assert "b: The command exited" in pull["body"] and "````\na: touch a" in pull["body"]
    task_file(tmp_path, {"a": "touch edited", "b": "touch b"}, check="test -e README.md")
    assert report("resume")["pull_requests"] == [pull["url"]] and "Not included" not in pull["body"]
    assert git(hub.remote, "diff", "--name-only", "main", result["branch"]).split() == ["b", "edited"]


@pytest.mark.thorough
async def test_each_task_gets_a_branch_with_only_what_it_needs(repo, hub):
    tasks = {"a": "touch a", "b": "touch b", "c": {"prompt": "touch c", "after": "a"}, "d": "mv b d"}
    await run(tasks, pr="each", jobs=1, check="true")
    files = [
        git(hub.remote, "diff", "--name-only", "main", pull["headRefName"]).split() for pull in hub.pulls
    ]
    assert sorted(files) == [["a"], ["a", "c"], ["b"], ["d"]]


@pytest.mark.thorough
async def test_a_task_that_shared_a_changelog_is_proposed_alone_and_signed(repo, hub, signing):
    commit(repo, {"NEWS.md": "# News\n\n- old\n"})
    git(repo, "push", "-q", "origin", "main")
    result = await run(
        {name: f"echo '- {name}' >> NEWS.md" for name in "abc"}, pr="each", jobs=2, check="true"
    )
    heads = [git(hub.remote, "rev-parse", pull["headRefName"]) for pull in hub.pulls]
    assert sorted(git(repo, "show", f"{head}:NEWS.md").partition("old\n")[2] for head in heads) == [
        "- a",
        "- b",
        "- c",
    ]
    assert {git(repo, "log", "-1", "--format=%G?", head) for head in heads} == {"G"} and result[
        "status"
    ] == "done"
    assert all(head in pull["body"] for head, pull in zip(heads, hub.pulls, strict=True))


@pytest.mark.thorough
def test_a_pull_request_that_cannot_work_is_refused_first_and_one_that_fails_can_be_resumed(repo, hub, marks):
    command = ["run", "-t", 'echo x >> "$MARKS/ran"; touch a', "--worker", "shell", "--pr", "each"]
    git(repo, "switch", "-qc", "unpushed")
    assert "has no branch unpushed" in fanfold(*command, code=2).stderr
    git(repo, "switch", "-q", "main")
    hub.down = True
    assert "The hub is down" in report(*command, code=1)["reason"]["message"]
    hub.down = False
    git(repo, "config", "user.name", "Renamed")  # So that the commit which it pushes next is another.
    assert len(report("resume")["pull_requests"]) == 1 and (marks / "ran").read_text() == "x\n"


@pytest.mark.thorough
@pytest.mark.parametrize("how", ["one", "each"])
def test_a_secret_that_is_known_only_after_it_landed_is_not_pushed(repo, hub, tmp_path, monkeypatch, how):
    tasks = {"a": "printf late-%s 0c4b7e19d2f6a853 > a", "b": {"prompt": "mv a b; : > b", "after": "a"}}
    report("run", task_file(tmp_path, tasks))
    monkeypatch.setenv("LATE_TOKEN", "late-0c4b7e19d2f6a853")
    result = report("resume", f"--pr={how}", code=1)
    assert "holds the secret LATE_TOKEN" in result["reason"]["message"]
    assert git(hub.remote, "branch", "--format=%(refname:short)") == "main" and not hub.pulls
