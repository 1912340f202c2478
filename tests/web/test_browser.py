"""The page in headless Chromium."""

import asyncio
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
from tests.running import NATIVE, awaiting, endings, fanfold, report, require, run, task_file, tasks_of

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


async def order(page, button, verb):
    await page.get_by_role("button", name=button, exact=True).click()
    await page.get_by_role("dialog").get_by_role("button", name=verb).click()
    await expect(page.get_by_role("dialog")).to_be_hidden()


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

        await expect(row(page, "edit")).to_contain_text("merged")
        for phase in ("queued", "working", "landing"):
            await expect(row(page, "edit").locator(f"i.{phase}")).to_have_count(1)
        await expect(page.locator("#chart .curve")).to_be_attached()
        await page.get_by_label("Merge queue").get_by_role("button", name="edit").click()
        await page.get_by_role("tab", name="Diff").click()
        await expect(panel.locator(".removed pre")).to_have_text(["2", "", "-b"])
        await expect(panel.locator(".added pre")).to_have_text(["", "2", "+B"])

        await row(page, "listen").click()
        await page.get_by_role("button", name="Message").click()
        await page.keyboard.type("Use tabs/spaces 2")
        await page.get_by_role("button", name="Send").click()
        await expect(page.get_by_text("Sent.")).to_be_visible()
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
    for token, then in (("wrong", "That token was refused"), (server.token, "risky is blocked")):
        await page.get_by_label("Token").fill(token)
        await page.keyboard.press("Enter")
        await expect(page.get_by_text(then).first).to_be_visible()
    await row(page, "risky").click()
    await order(page, "Approve", "Approve and resume")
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
        assert not await page.locator("img").count()
    assert address in requests and not [url for url in requests if url.startswith("file:") and url != address]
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
        assert await rows.count() < 30 and await page.locator("*").count() < 1000
        for key in ("ArrowLeft", "ArrowLeft"):
            await page.keyboard.press(key)
        await expect(chosen).to_have_attribute("aria-expanded", "false")
        await expect(rows.last).to_contain_text("task-990")
        await page.keyboard.type("/task-512\nj")
        await expect(rows.locator("b")).to_have_text(["task-510", "task-512"])
        await expect(page.get_by_role("tabpanel")).to_contain_text("Do 512")
        await page.keyboard.press("3")
        await expect(page.get_by_role("tab", selected=True)).to_have_text("Output")
