import signal

import httpx2
import pytest

from tests.running import start


@pytest.fixture
def serve(monkeypatch):
    """`serve(*flags)` starts `fanfold serve`. The process gets `link`, `url`, `token` and `api`."""
    monkeypatch.delenv("FANFOLD_TOKEN", raising=False)
    servers = []

    def begin(*flags):
        servers.append(server := start("serve", "--port", 0, *flags))
        server.link = server.stdout.readline().split()[1]
        server.url, _, server.token = server.link.partition("#token=")
        headers = {"authorization": f"Bearer {server.token}"} if server.token else {}
        server.api = httpx2.Client(base_url=f"{server.url}api", headers=headers, trust_env=False, timeout=60)
        return server

    yield begin
    for server in servers:
        server.api.close()
        server.send_signal(signal.SIGINT)
        # It logs nothing, so neither a traceback nor the token.
        assert server.communicate() == ("", "")
