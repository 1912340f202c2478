import ast
import json
import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

import fanfold as api
from fanfold.flows.workflow_script import BUILT_IN
from fanfold.testing import Call, Shell
from tests.repos import commit, git
from tests.running import NATIVE, endings, fanfold, report


def test_they_use_the_public_api_alone():
    for path in BUILT_IN.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("fanfold"):
                assert node.module in ("fanfold", "fanfold.flows.builtin._shared", "fanfold.formats.prompts")
                assert node.module != "fanfold" or {name.name for name in node.names} <= set(api.__all__)


@pytest.mark.thorough
def test_best_of_lands_the_judges_pick_of_those_that_pass(repo, scripted):
    def script(request):
        if request.prompt.startswith("Several"):
            return '{"winner": "try-3", "why": "plainest"}'
        return "Done." if request.step else Shell(f"echo {request.model} > answer")

    model = scripted(script)
    workers = "workers=openai-chat:wrong,anthropic:good,openai:best"
    options = ["--check", "! grep -q wrong answer", "--repairs", 0, "--model", NATIVE]
    result = report("run", "best-of", "--arg", "task=Answer", "--arg", workers, *options)
    assert endings(result) == {"try-1": "failed", "try-2": "done", "try-3": "merged", "judge": "done"}
    assert git(repo, "show", f"{result['branch']}:answer") == "best" and result["value"]["winner"] == "try-3"
    assert "+good" in model.requests[-1].prompt and "+wrong" not in model.requests[-1].prompt
    calls = len(model.requests)
    assert report("resume", "--repairs", 0)["branch"] == result["branch"]
    assert all(request.model == "wrong" for request in model.requests[calls:])


@pytest.mark.thorough
def test_review_keeps_the_findings_that_survive_refutation(repo, scripted):
    def script(request):
        if request.prompt.startswith("A reviewer"):
            return json.dumps({"refuted": "imagined" in request.prompt, "why": "guarded above"})
        assert "+return 1 / n" in request.prompt
        faults = (
            ["Divides by zero", "An imagined race"]
            if "wrong behaviour" in request.prompt
            else ["divides by zero"]
        )
        return json.dumps({"findings": [{"file": "a.py", "line": 1, "fault": fault} for fault in faults]})

    model = scripted(script)
    commit(repo, {"a.py": "return 1 / n\n"})
    value = report("run", "review", "--model", NATIVE)["value"]
    assert [finding["fault"].lower() for finding in value["findings"]] == ["divides by zero"]
    assert value["refuted"][0]["rebuttals"] == ["guarded above"] * 2 and len(model.requests) == 3 + 4
    assert "--arg base" in fanfold("run", "review", "--arg", "base=main", "--model", NATIVE, code=2).stderr


@pytest.fixture
def site(tmp_path):
    (folder := tmp_path / "site").mkdir()
    (folder / "otters.html").write_text("<h1>Otters</h1><p>They hold hands asleep.</p>")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.thorough
def test_deep_research_cites_only_what_was_fetched_and_upheld(tmp_path, scripted, site):
    page = f"{site}/otters.html"
    claims = {
        "hold hands": f"{page}#sleep",
        "can fly": page,
        "speak French": f"{site}/invented",
        "knit": f"{site}/gone",
    }

    def script(request):
        if request.prompt.startswith("Split"):
            return '{"angles": ["sleep", "skills"]}'
        if request.prompt.startswith("Write"):
            said = re.findall(r"^- (.*)", request.prompt, re.M)
            return json.dumps(
                {"report": f"They {', '.join(said)}. They vote [7-9], says {site}/made-up. [a](//x.example)"}
            )
        if not request.turn:
            return [Call("WebFetch", url=f"{site}/gone"), Call("WebFetch", url=page)]
        if request.prompt.startswith("Check"):
            return json.dumps({"holds": re.search("Claim: (.*)", request.prompt)[1] in request.results[1]})
        return json.dumps({"claims": [{"text": text, "url": url} for text, url in claims.items()]})

    model = scripted(script)
    options = ["--arg", "question=What do otters do?", "--model", NATIVE, "--allow-fetch", "127.0.0.1"]
    done = fanfold("run", "deep-research", *options, cwd=tmp_path)
    assert done.stdout.startswith(
        "They hold hands [1]. They vote [no source], says [no source]. [a][no source]"
    )
    assert re.findall(r"http://[^\s>]+", done.stdout) == [page]
    assert "never fetched: speak French" in done.stderr and "never fetched: knit" in done.stderr
    assert "voted down: can fly" in done.stderr and not any(
        "Read" in request.tools for request in model.requests
    )
