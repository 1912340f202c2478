"""Every test gets a home folder, a state folder and a git identity of its own, and no real key."""

import gc
import itertools
import os
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import platformdirs
import pytest
from hypothesis import settings

from fanfold.core.gc_tuning import bulk_import
from fanfold.testing import ScriptedModel
from tests.agent_clis import agent_env as agent_env
from tests.repos import make_repo
from tests.runners import runners as runners
from tests.serving import serve as serve
from tests.subscription import subscribed as subscribed

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
_homes = itertools.count()

# Under `nohup` or `&` these are ignored, and would be by every program that a test starts and signals.
# A handler, unlike SIG_IGN, is not handed on.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Each worker imports every test module and SDK. Let it cache them, and keep the collector off them."""
    with pytest.MonkeyPatch.context() as patch, bulk_import():
        patch.setattr(sys, "dont_write_bytecode", False)
        result = yield
        gc.freeze()
    return result


def pytest_collection_modifyitems(items):
    """A test that mostly waits costs nothing beside the others, and its whole length after them."""
    items.sort(key=lambda item: not item.get_closest_marker("waits"))


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    # A numbered folder would list all those of the earlier tests.
    folder = tmp_path_factory.mktemp(f"home{next(_homes)}", numbered=False)
    for name in list(os.environ):
        if name.startswith(
            (
                "ANTHROPIC_",
                "OPENAI_",
                "CLAUDE",
                "CODEX_",
                "GEMINI_",
                "GOOGLE_",
                "OPENCODE_",
                "GH_",
                "GITHUB_",
                "OTEL_",
                "GIT_",
                "XDG_",
                "FANFOLD_HOME",
            )
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("FANFOLD_HOME", str(folder / "fanfold"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    (folder / ".gitconfig").write_text("[user]\nname = Tester\nemail = tester@example.com\n")
    return folder


@pytest.fixture(autouse=True)
def no_learned_secrets(monkeypatch):
    """A process keeps the secrets of every project that it has opened, and their labels stay taken."""
    monkeypatch.setattr("fanfold.core.secrets._in_projects", {})


@pytest.fixture
def repo(tmp_path, monkeypatch):
    """A repository with one commit, as the working folder."""
    folder = make_repo(tmp_path / "repo", {"README.md": "hello\n", "config.txt": "a\nb\nc\n"})
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def unconfined(home, monkeypatch):
    """Runs use `process` unless told otherwise, so commands can write anywhere and tell their real pids."""
    config = platformdirs.user_config_path("fanfold", ensure_exists=True) / "config.toml"
    config.write_text('isolation = "process"\n')
    monkeypatch.setattr("fanfold.executor.isolations.DEFAULT", "process")


@pytest.fixture
def outside():
    """A folder that is in neither the home nor /tmp, so that a sandbox shows it."""
    with tempfile.TemporaryDirectory(dir="/var/tmp", prefix="fanfold-test-") as folder:
        yield Path(folder).resolve()


@pytest.fixture
def marks(tmp_path, monkeypatch, unconfined):
    """A folder outside the repository, `$MARKS` to commands, where they leave and await signs."""
    folder = tmp_path / "marks"
    folder.mkdir()
    monkeypatch.setenv("MARKS", str(folder))
    return folder


@pytest.fixture
def scripted(monkeypatch):
    """`scripted(script)` starts a model and points this process, and those that it starts, at it."""
    with ExitStack() as models:

        def start(script, **options):
            model = models.enter_context(ScriptedModel(script, **options))
            for name, value in model.env.items():
                monkeypatch.setenv(name, value)
            return model

        yield start
