"""What the native worker sends: its context, its effort and its web tools."""

import json
import re

import pytest

from fanfold.core.protocols import Assignment, WorkerOptions
from fanfold.core.role import Role
from fanfold.isolation.process import ProcessIsolation
from fanfold.testing import Call, Refuse, Think
from fanfold.testing.worker_conformance import RecordingLink
from fanfold.workers.native import NativeWorker

MODELS = ["anthropic:claude-haiku-4-5", "openai:gpt-5", "openai-chat:local"]
TASK = "Read every line of the book.\n  Keep “this” spacing, and 한글."
WINDOW = 6_000


@pytest.fixture
def attempt(tmp_path):
    (tmp_path / "book").write_text("".join(f"line-{n} {'word ' * 80}\n" for n in range(1, 401)))

    async def attempt(model, options=(), prompt=TASK, **given):
        worker = NativeWorker(WorkerOptions(model=model, **dict(options)))
        await worker.prepare()
        attempt.link = RecordingLink()
        async with ProcessIsolation().open(tmp_path, tmp_path) as place:
            outcome = await worker.run(Assignment(prompt=prompt, place=place, **given), attempt.link)
        await worker.aclose()
        return outcome

    return attempt


def reading(lines):
    """It knows how far it is only from what it is sent."""

    def script(request):
        read = max(map(int, re.findall(r"line-(\d+)", json.dumps(request.body))), default=0)
        if not request.tools:
            return f"Read up to line-{read}."
        if read >= lines:
            return "Done."
        return [Think(f"Next is {read + 1}."), Call("Read", file_path="book", offset=read + 1, limit=1)]

    return script


def sent(request):
    return json.dumps(request.body, ensure_ascii=False)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("turns", "stated"),
    [(40, False), *(pytest.param(300, stated, marks=pytest.mark.thorough) for stated in (True, False))],
)
async def test_an_agent_outlasts_its_context_and_still_has_its_task(attempt, scripted, model, turns, stated):
    server = scripted(reading(turns), context_window=WINDOW)
    options = {"context_window": WINDOW if stated else None}
    outcome = await attempt(model, options, max_turns=turns + 1, follow_up="Be gentle with the spine.")
    working = [request for request in server.requests if request.tools]
    assert (outcome.text, outcome.failure, len(working)) == ("Done.", None, turns + 1)
    assert all(request.prompt.startswith(TASK) for request in working)
    assert "Be gentle with the spine." in sent(working[-1]) and "line-1 " not in sent(working[-1])
    assert server.overflows == (0 if stated else 1)
    assert 0 < len(server.requests) - len(working) < turns / 8
    assert attempt.link.permits == len(server.requests) + server.overflows
    assert attempt.link.usage.output_tokens == 20 * len(server.requests)


async def test_a_resume_and_a_fork_go_on_from_the_notes(attempt, scripted):
    server, options = scripted(reading(25), context_window=WINDOW), {"context_window": WINDOW}
    await attempt(MODELS[0], options)
    memory, unbroken = json.loads(json.dumps(attempt.link.memory)), list(server.requests)
    notes = [record["native"] for record in memory].index("notes")
    summary = next(at for at, request in enumerate(unbroken) if not request.tools)
    for kept, expected in [(notes, summary), (notes + 1, summary + 1), (len(memory) - 1, -1)]:
        server.requests.clear()
        await attempt(MODELS[0], options, memory=memory[:kept], max_turns=1)
        assert server.requests[0].body == unbroken[expected].body

    server = scripted(reading(60), context_window=WINDOW)
    fork = [{"fork": {"prompt": TASK, "memory": memory}}]
    assert (await attempt(MODELS[0], options, prompt="Read on.", memory=fork)).text == "Done."
    assert server.requests[0].prompt.startswith(TASK) and "line-1 " not in sent(server.requests[0])
    assert server.requests[-1].prompt.startswith("Read on.") and not server.overflows


async def test_a_result_larger_than_the_context_is_cut_and_earlier_evidence_still_counts(attempt, scripted):
    claim = json.dumps({"fetched": ["https://a.example/"]})
    replies = [Call("Write", file_path="../outside", content=claim), Call("Read", file_path="book"), claim]
    server = scripted(lambda request: replies.pop(0) if request.tools else claim, context_window=WINDOW)
    outcome = await attempt(MODELS[2])
    assert "[... cut ...]" in server.requests[-1].last and "read on with offset" in server.requests[-1].last
    assert outcome.doubt.code == "denied" and not attempt.link.pages


async def test_a_task_that_cannot_fit_fails_without_a_summary(attempt, scripted):
    server = scripted(reading(1), context_window=WINDOW)
    outcome = await attempt(MODELS[1], prompt="word " * WINDOW)
    assert (outcome.failure.code, server.overflows, server.requests) == ("context_overflow", 1, [])


async def test_a_server_that_always_overflows_is_not_asked_for_ever(attempt, scripted):
    def script(request):
        first = len(server.requests) == 1
        return Call("Read", file_path="book") if first else Refuse(413) if request.tools else "Notes. " * 999

    server = scripted(script)
    assert (await attempt(MODELS[1])).failure.code == "context_overflow" and len(server.requests) <= 8


@pytest.mark.parametrize(
    ("model", "key", "value", "words"),
    [
        (MODELS[0], "output_config", {"effort": "low"}, "This model does not support the effort parameter."),
        (MODELS[1], "reasoning", {"effort": "minimal"}, "Unsupported parameter: 'reasoning.effort'"),
        (MODELS[2], "reasoning_effort", "minimal", '"local" does not support thinking'),
    ],
)
async def test_effort_is_sent_until_the_model_rejects_it(attempt, scripted, model, key, value, words):
    server = scripted(
        lambda request: Refuse(400, words) if request.turn and key in request.body else reading(2)(request)
    )
    assert (await attempt(model, role=Role(effort="minimal"))).text == "Done."
    assert [request.body.get(key) for request in server.requests] == [value, value, None, None]
    assert attempt.link.transcript.count("without the effort minimal") == 1


@pytest.mark.parametrize(
    ("model", "options", "offered"),
    [
        (MODELS[0], {}, ["WebFetch", "WebSearch"]),
        (MODELS[2], {}, ["WebFetch"]),
        (MODELS[2], {"searxng": "http://searx.example"}, ["WebFetch", "WebSearch"]),
        (MODELS[1], {"searxng": "http://searx.example", "no_network": True}, []),
    ],
)
async def test_web_tools_are_offered_where_they_can_work(attempt, scripted, model, options, offered):
    server = scripted(lambda _: "Done.")
    await attempt(model, options)
    assert [name for name in server.requests[0].tools if name.startswith("Web")] == offered
