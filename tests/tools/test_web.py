"""Every request here goes to the test's own server on loopback."""

import asyncio
import gzip
import socket
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from fanfold.core.errors import UsageError
from fanfold.isolation.process import ProcessIsolation
from fanfold.tools import web_fetch as fetching
from fanfold.tools.web_download import BODY_BYTES
from fanfold.tools.web_fetch import web_fetch
from fanfold.tools.web_search import searxng, web_search
from tests.tools.agents import Agent, role

PAGE = """<meta charset="windows-1252"><style>p {}</style><script>hidden()</script>
<h1>Café</h1><p>See <a href="../more">the_rest</a>.</p><pre>x = 1</pre>"""


@pytest.fixture
async def site(root):
    async def handle(request):
        site.asked.append(request)
        match request.path:
            case "/docs/page":
                return web.Response(body=PAGE.encode("cp1252"), content_type="text/html")
            case "/to":
                raise web.HTTPFound(request.query.get("url", "/to"))
            case "/long":
                return web.Response(text="a" * 30_000 + "the end")
            case "/packed":
                return web.Response(
                    body=gzip.compress(b"a" * (BODY_BYTES + 1)), headers={"Content-Encoding": "gzip"}
                )
            case "/image":
                return web.Response(body=b"\x89PNG\0", content_type="image/png")
            case "/silent":
                await asyncio.Event().wait()
            case "/searx/search" if request.query["format"] == "json":
                hit = {"url": "https://a.example/", "title": "A", "content": request.query["q"]}
                return web.json_response({"results": [hit, hit, {"url": "https://b.example/"}]})
            case "/closed/search":
                raise web.HTTPForbidden
            case "/other/search":
                return web.Response(text="<html>")
        raise web.HTTPNotFound

    def agent(allow=("127.0.0.1",), **rights):
        return Agent(place, role(**rights), lambda link: [web_fetch(link, allow)])

    def searcher(path, **rights):
        return Agent(place, role(**rights), lambda _: [web_search(searxng(site.url + path))])

    app = web.Application()
    app.router.add_get("/{path:.*}", handle)
    async with TestServer(app, host="127.0.0.1") as server, ProcessIsolation().open(root, root) as place:
        site = SimpleNamespace(url=f"http://127.0.0.1:{server.port}", port=server.port, asked=[])
        site.agent, site.searcher = agent, searcher
        yield site


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """Every name leads to the test's server, and no resolver is asked."""
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, port, *a, **k: resolve("127.0.0.1", port, *a, **k))


async def test_a_page_comes_as_markdown_and_is_recorded_under_both_its_urls(site):
    agent, asked, final = site.agent(), f"{site.url}/to?url=/docs/page", f"{site.url}/docs/page"
    text = (await agent.call("WebFetch", url=asked)).text
    assert text == f"[{final}]\n# Café\n\nSee [the_rest]({site.url}/more).\n\n```\nx = 1\n```"
    assert agent.link.pages == {asked, final}


@pytest.mark.parametrize("host", ["127.0.0.1", "site.example", "127.1", "0x7f000001", "[::ffff:127.0.0.1]"])
async def test_a_private_address_gets_no_request_unless_it_is_allowed(site, host):
    url = f"http://{host}:{site.port}/long"
    result = await site.agent(allow=()).call("WebFetch", url=url)
    assert result.status == "refused" and "--allow-fetch" in result.text and not site.asked
    assert (await site.agent().call("WebFetch", url=url)).status == "ok"


async def test_each_redirect_meets_the_guard_and_the_role(site):
    url = f"http://site.example:{site.port}/to?url={site.url}/long"
    for agent, why in [
        (site.agent(allow=["site.example"]), "not a public address"),
        (site.agent(allowed="WebFetch(domain:site.example)"), "fits no pattern"),
    ]:
        result = await agent.call("WebFetch", url=url)
        assert result.status == "refused" and why in result.text
        assert len(agent.link.denials) == 1 and not agent.link.memory
    assert [request.path for request in site.asked] == ["/to", "/to"]


async def test_a_proxy_in_the_environment_is_not_used(site, monkeypatch):
    monkeypatch.setenv("http_proxy", site.url)
    monkeypatch.setenv("no_proxy", "")
    await site.agent().call("WebFetch", url=f"http://site.example:{site.port}/long")
    assert site.asked[0].raw_path == "/long"


async def test_a_long_page_is_read_in_parts(site):
    assert (await site.agent().call("WebFetch", url=f"{site.url}/long")).text.endswith("offset=30000.]")
    rest = await site.agent().call("WebFetch", url=f"{site.url}/long", offset=30_000)
    assert rest.text.endswith("]\nthe end")


@pytest.mark.parametrize(
    ("path", "why"),
    [
        ("/gone", "HTTP 404"),
        ("/to", "more than 10 times"),
        ("/to?url=file:///nothing", "must start with http"),
        ("/packed", "5 MiB"),
        ("/image", "image/png"),
        ("/silent", "stopped after 0.2 s"),
    ],
)
async def test_a_fetch_that_fails_says_why_and_is_not_recorded(site, path, why, monkeypatch):
    monkeypatch.setattr(fetching, "SECONDS", 0.2 if path == "/silent" else 30)
    agent = site.agent()
    result = await agent.call("WebFetch", url=site.url + path)
    assert result.status == "error" and why in result.text and not agent.link.memory


@pytest.mark.parametrize("path", ["/searx", "/searx/", "/searx/search"])
async def test_searxng_gets_the_query_as_text(site, path):
    result = await site.searcher(path).call("WebSearch", query="c++ & format=rss #1")
    assert result.text == "A\nhttps://a.example/\nc++ & format=rss #1\n\nhttps://b.example/"


async def test_what_is_wrong_with_a_search_is_named(site):
    assert "search.formats" in (await site.searcher("/closed").call("WebSearch", query="a")).text
    assert "did not answer as" in (await site.searcher("/other").call("WebSearch", query="a")).text
    assert (await site.searcher("/searx", allowed="Read").call("WebSearch", query="a")).status == "refused"
    with pytest.raises(UsageError, match="must be a URL"):
        searxng("localhost:8888")
