"""A stand-in for GitHub on a Unix socket, for the real `gh`. Every list comes in pages of two."""

import json
import re
import tempfile
import threading
from http.server import BaseHTTPRequestHandler
from itertools import count
from socketserver import ThreadingUnixStreamServer
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest

from tests.repos import git
from tests.running import require

HOST = "github.localhost"
URL = f"https://{HOST}/acme/shop"
PAGE = 2
LISTS = {"pulls/comments": "line", "pulls/reviews": "review", "issues/comments": "conversation"}


class Hub(ThreadingUnixStreamServer):
    def __init__(self, address, remote):
        super().__init__(address, Handler)
        self.remote, self.down, self.later_pages, self.ids = remote, False, 0, count(100)
        self.pulls, self.said, self.runs, self.resolved = [], [], [], set()
        self.checks, self.statuses, self.lacks = [], [], None
        self.rights = {"me": "write", "ann": "admin"}

    def say(self, kind, login, body, pull=1, **fields):
        user = {"login": login, "type": "Bot" if "[" in login else "User"}
        on_line = {"side": "RIGHT", "line": None, "diff_hunk": "@@ -1 +1 @@\n+code"} if kind == "line" else {}
        self.said.append(
            {"id": next(self.ids), "of": (kind, pull), "user": user, "body": body} | on_line | fields
        )
        return self.said[-1]["id"]

    def comment(self, number):
        return next(each for each in self.said if each["id"] == int(number))

    def fail(self, commit, log):
        """The failed run comes after two that passed, as does its failed job."""
        for name, conclusion in (("lint", "success"), ("docs", "success"), ("test", "failure")):
            self.runs.append(
                {"id": next(self.ids), "name": name, "conclusion": conclusion, "head_sha": commit, "log": log}
            )

    def add_fork(self, repo):
        """From now on the user may only read the repository. Returns the address of their fork."""
        self.rights["me"], fork = "read", self.remote.with_name("fork.git")
        git(repo, "clone", "-q", "--bare", self.remote, fork)
        for path, url in ((self.remote, URL), (fork, f"git@{HOST}:me/shop.git")):
            git(repo, "config", "--global", f"url.{path}.insteadOf", url)
        return url


class Handler(BaseHTTPRequestHandler):
    def serve(self):
        address, size = urlsplit(self.path), int(self.headers["Content-Length"] or 0)
        self.asked, self.query = json.loads(self.rfile.read(size) or "{}"), dict(parse_qsl(address.query))
        self.address, self.status, self.extra = address.path, 200, {}
        if self.server.lacks and re.search(self.server.lacks, address.path):
            self.status, reply = 404, {"message": "Not Found"}
        elif address.path.endswith("graphql"):
            reply = self.graphql(self.asked["query"], self.asked.get("variables") or {})
        else:
            reply = self.rest(address.path.strip("/").split("/"))
        self.send_response(self.status)
        kind = "text/plain" if isinstance(reply, str) else "application/json"
        for name, value in {"Content-Type": kind, **self.extra}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

    do_GET = do_POST = do_PATCH = do_DELETE = serve

    def rest(self, path):
        hub = self.server
        match self.command, path[3:] if path[0] == "repos" else path:
            case "GET", ["user"]:
                return {"login": "me", "type": "User"}
            case "GET", []:
                own, shop = path[1] == "me", {"name": "shop", "owner": {"login": "acme"}}
                rights = {"permissions": {"pull": True, "push": own or hub.rights["me"] != "read"}}
                fork = {"owner": {"login": "me", "type": "User"}, "parent": shop} if own else {}
                return shop | rights | fork | {"fork": own}
            case "GET", ["branches", name]:
                return {"commit": {"sha": git(hub.remote, "rev-parse", name)}}
            case "GET", ["collaborators", login, "permission"]:
                if hub.rights["me"] == "read":
                    self.status = 403
                    return {"message": "Must have push access to view collaborator permission."}
                return {"permission": hub.rights.get(login, "read")}
            case "GET", ["pulls" | "issues" as kind, number, what]:
                return self.page([c for c in hub.said if c["of"] == (LISTS[f"{kind}/{what}"], int(number))])
            case "POST", ["issues", number, "comments"]:
                return {"id": hub.say("conversation", "me", self.asked["body"], int(number))}
            case "PATCH", ["issues", "comments", number]:
                return hub.comment(number).update(self.asked) or {}
            case "DELETE", ["issues", "comments", number]:
                return hub.said.remove(hub.comment(number)) or {}
            case "GET", ["actions", "runs"]:
                return {
                    "workflow_runs": self.page(
                        [r for r in hub.runs if r["head_sha"] == self.query["head_sha"]]
                    )
                }
            case "GET", ["actions", "runs", number, "jobs"]:
                jobs = [{"id": 1, "conclusion": "success"}] * 2
                return {
                    "jobs": self.page([*jobs, {"id": int(number), "name": "unit", "conclusion": "failure"}])
                }
            case "GET", ["actions", "jobs", number, "logs"]:
                self.status, self.extra["Location"] = 302, f"http://logs.{HOST}/log/{number}"
                return ""
            case "GET", ["log", number]:
                return next(run["log"] for run in hub.runs if run["id"] == int(number))
            case "GET", ["commits", commit, "check-runs"]:
                checks = [
                    run | {"app": {"slug": "github-actions"}} for run in hub.runs if run["head_sha"] == commit
                ]
                return {"check_runs": self.page(checks + hub.checks)}
            case "GET", ["commits", _, "status"]:
                return {"statuses": self.page(hub.statuses)}
        self.status = 404
        return {"message": "Not Found"}

    def page(self, items):
        number = int(self.query.get("page", 1))
        self.server.later_pages += number > 1
        if items[number * PAGE :]:
            query = urlencode(self.query | {"page": number + 1})
            self.extra["Link"] = f'<http://api.{HOST}{self.address}?{query}>; rel="next"'
        return items[(number - 1) * PAGE : number * PAGE]

    def graphql(self, query, given):
        hub, pulls = self.server, self.server.pulls
        if change := re.search(r"(create|update|close|reopen)PullRequest", query):
            if hub.down or len(given["input"].get("body", "")) > 65_536:
                return {"errors": [{"message": "The hub is down" if hub.down else "Body is too long"}]}
            if change[1] == "create":
                number, head = len(pulls) + 1, given["input"]["headRefName"]
                owner, _, branch = head.rpartition(":")
                made = {"id": f"P{number}", "url": f"{URL}/pull/{number}"}
                of_head = {
                    "head": head,
                    "headRefName": branch,
                    "headRepositoryOwner": {"login": owner or "acme"},
                }
                pulls.append(given["input"] | made | of_head | {"number": number, "state": "OPEN"})
                return {"data": {change[0]: {"pullRequest": made}}}
            states = {"close": {"state": "CLOSED"}, "reopen": {"state": "OPEN"}}
            pulls[int(given["input"]["pullRequestId"][1:]) - 1] |= states.get(change[1], given["input"])
            return {"data": {change[0]: {}}}
        if "pullRequests(" in query:
            states = given.get("state") or given.get("states") or ["OPEN"]
            found = [
                pull for pull in pulls if pull["headRefName"] in given.values() and pull["state"] in states
            ]
            return {"data": {"repository": {"pullRequests": {"nodes": found[::-1]}}}}
        if "projectItems" in query:
            return {"data": {}}
        if "$endCursor" in query and (field := re.search(r"(reviewThreads|reviews)\(", query)):
            nodes, at = list(self.nodes(field[1], given["number"])), int(given.get("endCursor") or 0)
            info = {"hasNextPage": bool(nodes[at + PAGE :]), "endCursor": str(at + PAGE)}
            connection = {"nodes": nodes[at : at + PAGE], "pageInfo": info}
            return {"data": {"repository": {"pullRequest": {field[1]: connection}}}}
        if "pullRequest(" in query:
            return {"data": {"repository": {"pullRequest": pulls[given.get("pr_number", 1) - 1]}}}
        shop = {"id": "R", "name": "shop", "owner": {"login": "acme"}, "defaultBranchRef": {"name": "main"}}
        return {"data": {"repository": shop}}

    def nodes(self, field, number):
        hub = self.server
        for each in hub.said:
            if field == "reviews" and each["of"] == ("review", number):
                can_push = hub.rights.get(each["user"]["login"], "read") != "read"
                yield {"author": each["user"], "authorCanPushToRepository": can_push}
            elif field == "reviewThreads" and each["of"] == ("line", number) and "in_reply_to_id" not in each:
                yield {
                    "isResolved": each["id"] in hub.resolved,
                    "comments": {"nodes": [{"databaseId": each["id"]}]},
                }

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(repo, tmp_path, monkeypatch):
    require("gh")
    git(tmp_path, "clone", "-q", "--bare", repo, "remote.git")
    git(repo, "remote", "add", "origin", tmp_path / "remote.git")
    git(repo, "remote", "add", "known-to-gh", URL)
    with tempfile.TemporaryDirectory() as folder, Hub(f"{folder}/hub", tmp_path / "remote.git") as server:
        (tmp_path / "config.yml").write_text(f"http_unix_socket: {folder}/hub\n")
        variables = {"GH_CONFIG_DIR": str(tmp_path), "GH_HOST": HOST, "GH_REPO": URL}
        for name, value in (variables | dict.fromkeys(["GH_TOKEN", "GH_ENTERPRISE_TOKEN"], "dummy")).items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
