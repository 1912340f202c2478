"""The real Claude Code in the sandbox, on stand-ins for Bedrock, Vertex and Foundry."""

import base64
import json
import os
import struct
import zlib
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web

from fanfold.testing import Shell
from tests import subscription
from tests.agent_clis import agent_env as agent_env
from tests.repos import make_repo
from tests.running import report
from tests.subscription import subscribed as subscribed
from tests.workers.test_users_setup import put

URL = "https://claude.ai"  # The stand-in answers for it.
LOGIN = {"type": "authorized_user", "client_id": "a", "client_secret": "b", "refresh_token": "c"}
FILES = {
    ".aws/config": "[default]\nregion = us-east-1\ncredential_process = HOME/tools/keys",
    ".aws/keys": json.dumps({"Version": 1, "AccessKeyId": "dummy-BEDROCK", "SecretAccessKey": "dummy"}),
    "tools/keys": "#!/bin/sh\ncat ~/.aws/keys",
    ".config/gcloud/application_default_credentials.json": json.dumps(LOGIN),
    ".azure/token": json.dumps({"accessToken": "dummy-FOUNDRY", "expires_on": 4_000_000_000}),
    "tools/az": "#!/bin/sh\ntouch ~/.azure/az.sess && cat ~/.azure/token",
}
FOLDERS = {"BEDROCK": ".aws", "VERTEX": ".config/gcloud", "FOUNDRY": ".azure"}
# No SDK may look for a machine's metadata service.
ENV = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "METADATA_SERVER_DETECTION": "none",
    "AZURE_TOKEN_CREDENTIALS": "dev",
    "AZURE_POD_IDENTITY_AUTHORITY_HOST": URL,
    "AWS_ENDPOINT_URL": URL,
    "CLOUD_ML_REGION": "global",
    "GOOGLE_CLOUD_PROJECT": "project",
    "ANTHROPIC_VERTEX_PROJECT_ID": "project",
}


def as_bedrock_chunk(event):
    """One message of AWS's event stream encoding."""
    named = {":event-type": b"chunk", ":message-type": b"event", ":content-type": b"application/json"}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(text)) + text
        for name, text in named.items()
    )
    payload = json.dumps({"bytes": base64.b64encode(event).decode()}).encode()
    message = struct.pack(">II", len(headers) + len(payload) + 16, len(headers))
    message += struct.pack(">I", zlib.crc32(message)) + headers + payload
    return message + struct.pack(">I", zlib.crc32(message))


@pytest.mark.thorough
@pytest.mark.parametrize("cloud", FOLDERS)
def test_it_gets_the_credentials_of_its_cloud_and_of_no_other(cloud, subscribed, tmp_path, monkeypatch):
    monkeypatch.setattr(subscription, "HOSTS", (*subscription.HOSTS, "oauth2.googleapis.com"))
    look = Shell(
        f"touch made; for each in {' '.join(FOLDERS.values())}; do ls -d ~/$each/*; done 2> /dev/null; :"
    )
    service = subscribed(lambda request: "Done: Work" if request.step else look)
    home, signed = service.claude.home, []

    async def answer(http):
        signed.append(http.headers["Authorization"])
        asked = await http.json() | {"model": "claude-sonnet-4-6", "stream": True}
        async with aiohttp.request("POST", f"{service.model.url}/v1/messages", json=asked) as reply:
            body = await reply.read()
        if cloud != "BEDROCK":
            return web.Response(body=body, content_type="text/event-stream")
        events = (line.removeprefix(b"data: ") for line in body.splitlines() if line.startswith(b"data: "))
        body = b"".join(map(as_bedrock_chunk, events))
        return web.Response(body=body, content_type="application/vnd.amazon.eventstream")

    async def token(http):
        return web.json_response({"access_token": "dummy-VERTEX", "expires_in": 3600})

    service.routes = dict.fromkeys(("response-stream", ":streamRawPredict", "/v1/messages"), answer)
    service.routes["/token"] = token
    put(home, {name: text.replace("HOME", str(home)) for name, text in FILES.items()})
    for program in (home / "tools").iterdir():
        program.chmod(0o755)
    (home / "tools/az").rename(Path(service.environment["PATH"].split(os.pathsep)[0], "az"))
    repo = make_repo(tmp_path / "repo", {".gitignore": "*.local.*"})
    chosen = {f"CLAUDE_CODE_USE_{cloud}": "1", f"ANTHROPIC_{cloud}_BASE_URL": URL}
    put(repo, {".claude/settings.local.json": {"env": chosen}})
    model = "us.anthropic." * (cloud == "BEDROCK") + "claude-sonnet-4-6"

    options = ("--worker", "claude", "--model", model, "--budget", 1, "--timeout", 40, "--retries", 0)
    result = report("run", "-t", "Go.", *options, cwd=repo, env=service.environment | ENV)
    assert result["status"] == "done" and result["usage"]["cost_usd"] > 0
    assert signed and all(f"dummy-{cloud}" in header for header in signed)
    (seen,) = service.model.requests[-1].results
    assert [name for name, folder in FOLDERS.items() if folder in seen] == [cloud]
