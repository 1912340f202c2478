import signal

import httpx2
import pytest

from tests.running import start


@pytest.fixture
def serve(monkeypatch):
    """`serve(*flags)` starts `fanfold serve`. The process gets `link`, `url`, `token`, `api` and `v1`."""
    monkeypatch.delenv("FANFOLD_TOKEN", raising=False)
    servers = []

    def begin(*flags):
        servers.append(server := start("serve", "--port", 0, *flags))
        first = server.stdout.readline()
        assert first, server.stderr.read()
        server.link = first.split()[1]
        server.url, _, server.token = server.link.partition("#token=")
        headers = {"authorization": f"Bearer {server.token}"} if server.token else {}
        server.api, server.v1 = (
            httpx2.Client(base_url=server.url + part, headers=headers, trust_env=False, timeout=60)
            for part in ("api", "v1")
        )
        return server

    yield begin
    for server in servers:
        server.api.close()
        server.v1.close()
        if server.returncode is None:
            server.send_signal(signal.SIGINT)
        # It logs nothing, so neither a traceback nor the token.
        said, logged = server.communicate()
        assert (logged, bool(server.token) and server.token in said) == ("", False)
