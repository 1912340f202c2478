"""The page in headless Chromium."""

import asyncio
import re
import shlex
import shutil
import signal
from contextlib import closing, contextmanager

import pytest
from playwright.async_api import async_playwright, expect

from fanfold import Fleet
from fanfold.core import events as ev
from fanfold.store import journal
from fanfold.store.runs import RunFolder, summarise
from fanfold.testing import Shell
from tests.repos import git, make_repo
from tests.running import NATIVE, awaiting, endings, fanfold, report, require, run, task_file, tasks_of
from tests.web import shop

pytestmark = pytest.mark.thorough
expect.set_options(timeout=60_000)

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
async def page():
    """It fails the test on an error in a script, a breach of the page's policy, or an alert."""
    require("chromium")
    faults = []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = await browser.new_page(viewport={"width": 1400, "height": 900}, reduced_motion="reduce")
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog))
        page.on("console", lambda said: said.text.startswith("Failed to load") or faults.append(said.text))
        yield page
        await browser.close()
    assert not faults


def row(page, name):
    return page.get_by_role("treeitem").filter(has=page.get_by_text(name, exact=True))


async def order(scope, button, verb, warning="", text=None):
    """Press a button, see what it says that it will do, and confirm."""
    await scope.get_by_role("button", name=button, exact=True).click()
    dialog = getattr(scope, "page", scope).get_by_role("dialog")
    await expect(dialog).to_contain_text(warning)
    if text:
        await dialog.get_by_role("textbox").fill(text)
    await dialog.get_by_role("button", name=verb).click()
    await expect(dialog).to_be_hidden()


async def test_a_whole_review_from_the_page_alone(tmp_path, monkeypatch, unconfined, serve, scripted, page):
    monkeypatch.chdir(repo := make_repo(tmp_path / "shop", shop.FILES))
    scripted(shop.script)
    assert len(shop.TASKS) == 60
    await run(shop.TASKS, model=NATIVE, check=shop.CHECK, repairs=0)
    await page.goto(serve().link)
    panel, status = page.get_by_role("tabpanel"), page.get_by_role("status")
    whole_run = page.get_by_role("button", name="Back to the whole run")

    def file(path):
        return panel.get_by_role("group", name=path, exact=True)

    await expect(panel.get_by_label("Failed")).to_contain_text("refs/fanfold/")
    await expect(panel.get_by_label("Changed tests")).to_be_in_viewport()
    landing = page.get_by_label("Merge queue").get_by_role("button", name="upgrade-money")
    await page.get_by_role("button", name="1 failed").click()
    await expect(page.get_by_role("treeitem").locator("b")).to_have_text(["zero-tax"])
    await page.go_back()
    await panel.get_by_label("Changed tests").get_by_role("link", name="tests/test_prices.py").click()
    await page.reload()
    test = file("tests/test_prices.py")
    await expect(page.locator("#subject")).to_have_text("upgrade-money")
    await expect(test.locator(".added .changed")).to_have_text([">", "1000"])
    await expect(test.locator(".added .keyword")).to_have_text("assert")
    await expect(file("package-lock.json")).to_have_text(re.compile(r"generated.*\+6,000 −0Read$"))  # noqa: RUF001
    await page.go_back()

    await page.get_by_role("tab", name="Grouped").click()
    await expect(panel).to_contain_text("49 times in 49 files")
    await panel.get_by_role("link", name="shop/refund_jobs.py").first.click()
    await expect(file("shop/refund_jobs.py").get_by_text("log.debug")).to_be_in_viewport()
    await expect(file("docs/banner.png")).to_contain_text("48,000 bytes")
    await expect(file("docs/index.md")).to_contain_text("renamed from docs/old-name.md")
    await page.get_by_label("Files").get_by_role("link", name="test_prices.py").click()
    for button, comment in (("Comment on line 4", shop.COMMENT), ("Comment on removed line 4", "Like this.")):
        await test.get_by_role("button", name=button).click()
        await test.get_by_role("textbox").fill(comment)
        await test.get_by_role("button", name="Add comment").click()
    await panel.get_by_label("docs/admin.md is read").check()
    await page.reload()
    await expect(test.locator(".comment")).to_contain_text(["for upgrade-money"] * 2)
    await order(page, "Send 2 comments", "Send", "takes the place of the commit of upgrade-money")
    await expect(test).to_have_count(0)  # Its new commit leaves the test as it was.
    await expect(panel.get_by_label("docs/admin.md is read")).to_be_checked()
    await page.get_by_role("tab", name="Summary").click()
    await expect(status).to_have_text("paused")
    await expect(panel.get_by_label("Changed tests")).to_have_count(0)
    await expect(landing).to_contain_text(
        git(repo, "log", "--branches", "--format=%h", "--", "package-lock.json")[:7]
    )

    await order(panel.get_by_label("Large or binary files"), "Drop", "Drop", "the commit of add-banner")
    await expect(page.get_by_role("button", name="1 dropped")).to_be_visible()
    await order(panel.get_by_label("Questions"), "Answer", "Send", "two tables of orders", "orders_v2")
    await expect(status).to_have_text("failed")
    await page.get_by_label("Filter").fill("upgrade")
    await page.set_viewport_size({"width": 390, "height": 800})
    await row(page, "upgrade-money").click()
    await page.get_by_role("tab", name="Transcript").click()
    await expect(whole_run).to_be_in_viewport()
    await expect(panel).to_contain_text(re.compile(r"test_prices.py, line 4:.*>= 1000.*Like this", re.DOTALL))
    assert await page.locator("html").evaluate("html => html.scrollWidth") == 390
    await order(page, "Apply", "Apply", "It holds nothing of add-banner, zero-tax")
    await expect(page.get_by_role("alert")).to_contain_text("Fast-forwarded main")
    await expect(page.get_by_role("button", name="Apply")).to_be_hidden()
    assert (repo / "tests/test_prices.py").read_text() == shop.TEST
    assert (repo / "package-lock.json").exists() and "orders_v2" in (repo / "index.sql").read_text()
    assert not (repo / "docs/banner.png").exists() and git(repo, "rev-list", "--count", "HEAD") == "59"


async def test_it_follows_a_live_run_opens_a_diff_messages_and_stops(repo, marks, serve, scripted, page):
    def script(request):
        if "Listen" in request.prompt:
            return f"Unneeded: {request.last}" if request.turn else Shell(awaiting("told"))
        return "Edited." if request.step else Shell(f"{awaiting('go')}; printf 'a\\nB\\nc\\n' > config.txt")

    scripted(script)
    tasks = {
        "edit": "Edit",
        "listen": "Listen",
        "slow": {"prompt": f"echo first; {awaiting('go')}; echo second; sleep 300", "worker": "shell"},
    }
    panel = page.get_by_role("tabpanel")
    await page.goto((server := serve()).link)
    await expect(page.get_by_text("No runs yet")).to_be_visible()
    assert "token" not in page.url and not await page.context.cookies()
    async with Fleet(tasks=tasks_of(tasks), model=NATIVE, check="true") as fleet:
        await row(page, "slow").click()
        await page.get_by_role("tab", name="Transcript").click()
        await expect(panel).to_have_text("first")
        (marks / "go").touch()
        await expect(panel).to_have_text("first second")
        await order(page, "Stop agent", "Stop")
        await expect(row(page, "slow")).to_contain_text("stopped by the user")

        await page.keyboard.press("Escape")
        await expect(row(page, "edit")).to_contain_text("merged")
        for phase in ("queued", "working", "landing"):
            await expect(row(page, "edit").locator(f"i.{phase}")).to_have_count(1)
        await expect(page.locator("#chart .curve")).to_be_attached()
        await page.get_by_label("Merge queue").get_by_role("button", name="edit").click()
        await page.get_by_role("tab", name="Diff").click()
        await expect(panel.locator(".removed")).to_have_text("b")
        await expect(panel.locator(".added")).to_have_text("B")

        await row(page, "listen").click()
        await page.get_by_role("button", name="Message").click()
        await page.keyboard.type("Use tabs/spaces 2")
        await page.get_by_role("button", name="Send").click()
        await expect(page.get_by_text("Sent. It is read at the next turn.")).to_be_visible()
        await page.get_by_role("tab", name="Transcript").click()
        await expect(panel).to_contain_text("Use tabs/spaces 2")
        (marks / "told").touch()
        await expect(row(page, "listen")).to_contain_text("Use tabs/spaces 2")
    assert endings(fleet.report()) == {"edit": "merged", "listen": "unchanged", "slow": "stopped"}
    await expect(page.get_by_role("button", name="Resume")).to_be_visible()
    server.send_signal(signal.SIGINT)
    await expect(page.get_by_role("status")).to_have_text("reconnecting")
    await asyncio.to_thread(server.wait)


async def test_a_token_can_be_typed_and_a_blocked_task_approved(repo, marks, serve, page, tmp_path):
    tasks = {"risky": {"prompt": "echo 'drop the production database'", "read_only": True}}
    report("run", task_file(tmp_path, tasks, gate=True), code=3)
    server = serve()
    await page.goto(server.url)
    for token, then in (("wrong", "That token was refused"), (server.token, "Blocked")):
        await page.get_by_label("Token").fill(token)
        await page.keyboard.press("Enter")
        await expect(page.get_by_text(then).first).to_be_visible()
    await row(page, "risky").click()
    await order(page, "Approve", "Approve")
    await expect(page.get_by_role("status")).to_have_text("done")
    await page.get_by_role("tab", name="Transcript").click()
    await expect(page.get_by_role("tabpanel")).to_have_text("drop the production database")


async def test_markup_shows_as_text_served_and_exported(repo, serve, page, tmp_path):
    said = f"</script><!--<script>{MARKUP}"
    command = f"echo {shlex.quote(said)} | tee {shlex.quote(MARKUP)}"
    await run({MARKUP: command})
    await asyncio.to_thread(fanfold, "show", "--html", "-o", tmp_path / "run.html")
    panel, requests = page.get_by_role("tabpanel"), []
    page.on("request", lambda request: requests.append(request.url))
    for address in (serve().link, (tmp_path / "run.html").as_uri()):
        requests.clear()
        await page.goto(address)
        await row(page, MARKUP).click()
        for tab in ("Summary", "Transcript", "Output", "Diff"):
            await page.get_by_role("tab", name=tab).click()
            await expect(panel).to_contain_text(said)
        await expect(panel.locator("summary b")).to_have_text(MARKUP)
        await page.reload()
        await expect(panel.locator(".added")).to_have_text(said)
        assert not await page.locator("img").count()
    assert address in requests and not [
        url for url in requests if url.startswith("file:") and not url.startswith(address)
    ]
    await expect(page.get_by_role("button", name="Resume")).to_be_hidden()


@contextmanager
def journalled(folder):
    """A live run that is no more than its journal. Yields the way to add events."""
    store = RunFolder.create(lambda _: False)
    with store.lock(), closing(journal.open_for_writing(store.journal)) as database:

        def emit(*events):
            with database:
                for event in events:
                    journal.add_event(database, event)

        emit(ev.RunOpened(store.run, str(folder), {}))
        store.write_summary(summarise(store.read(), folder))
        yield emit


async def test_a_thousand_agents_keep_the_page_small_and_the_keys_reach_them(repo, serve, page):
    rows, chosen = page.get_by_role("treeitem"), page.get_by_role("treeitem", selected=True)
    with journalled(repo) as emit:
        for n in range(1000):
            parent = f"a{n - n % 10}" if n % 10 else None
            emit(
                ev.Spawned(f"a{n}", f"task-{n}", {"prompt": f"Do {n}"}, parent), ev.Landed(f"a{n}", "c" * 40)
            )
        emit(ev.Returned({"found": MARKUP}))
        await page.goto(serve().link)
        await expect(page.get_by_role("tabpanel")).to_contain_text(f'"found": "{MARKUP}"')
        await page.get_by_role("tree").press("End")
        await expect(chosen).to_contain_text("task-999")
        await expect(chosen).to_be_in_viewport()
        emit(ev.Progressed("a999", "working", "the last word"))
        await expect(chosen).to_contain_text("the last word")
        assert await rows.count() < 40 and await page.locator("*").count() < 1000
        for key in ("ArrowLeft", "ArrowLeft"):
            await page.keyboard.press(key)
        await expect(chosen).to_have_attribute("aria-expanded", "false")
        await expect(rows.last).to_contain_text("task-990")
        await page.keyboard.type("/task-512\nj")
        await expect(rows.locator("b")).to_have_text(["task-510", "task-512"])
        await expect(page.get_by_role("tabpanel")).to_contain_text("Do 512")
        await page.keyboard.press("3")
        await expect(page.get_by_role("tab", selected=True)).to_have_text("Output")
