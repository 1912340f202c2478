"""Paths outside the checkout that its build files and links name."""

import socket
from contextlib import chdir
from pathlib import Path

import pytest

from fanfold.core.errors import UsageError
from fanfold.core.settings import Settings
from fanfold.roles import catalog
from fanfold.trust.vetting import VettedProject
from tests.repos import commit, make_repo
from tests.running import report
from tests.trust.asking import ONE_TASK, lacking, refusal, trust


def readable(repo, **options):
    project = VettedProject(repo, Settings.parse(options), catalog.load(repo), (), None)
    return list(map(Path, project.settings.allow_read))


def neighbour(folder):
    (folder / "common").mkdir(parents=True)
    for name in ("rules.mk", "base.json"):
        (folder / "common" / name).write_text("all:\n\t@true\n")
    return folder / "common"


@pytest.fixture
def in_home(home, monkeypatch):
    monkeypatch.chdir(repo := make_repo(home / "code/app", {"README.md": ""}))
    return repo


@pytest.mark.parametrize(
    ("file", "text", "path"),
    [
        ("Makefile", "include ../common/rules.mk", "rules.mk"),
        ("Makefile", "CFLAGS += -I../common\r\n", ""),
        ("Makefile", "all:\n\tcd ../common && make", ""),
        ("sub/Makefile", "include $(CURDIR)/../../common/rules.mk", "rules.mk"),
        ("CMakeLists.txt", "add_subdirectory(${CMAKE_SOURCE_DIR}/../common common)", ""),
        ("Cargo.toml", '[dependencies]\ncommon = { path = "../common" }', ""),
        ("go.mod", "replace example.com/common => ../common", ""),
        ("package.json", '{"dependencies": {"common": "file:../common"}}', ""),
        ("tsconfig.json", '{"extends": "../common/base"}', "base.json"),
        ("pyproject.toml", '[tool.uv.sources]\ncommon = { path = "../common", editable = true }', ""),
        ("requirements/dev.txt", "-e ../../common", ""),
        ("pom.xml", "<module>../common</module>", ""),
        ("settings.gradle", "includeBuild '../common'", ""),
    ],
)
def test_a_neighbour_that_a_build_file_names_is_readable(repo, tmp_path, file, text, path):
    common = neighbour(tmp_path)
    commit(repo, {file: text})
    assert readable(repo) == [common / path]


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("Makefile", "# See ../common"),
        ("Makefile", "all:\n\tcd build && cmake ../common"),
        ("Makefile", "include ../missing.mk ../app/rules.mk\nTOP = ../.."),
        ("Makefile", "install:\n\tcp app ~/code/common"),
        ("sub/Makefile", "include ../common/rules.mk"),
        ("README.md", "../common"),
    ],
)
def test_other_mentions_ask_for_nothing(in_home, file, text):
    neighbour(in_home.parent)
    commit(in_home, {file: text})
    assert readable(in_home) == []


@pytest.mark.parametrize("text", ["include ../common/rules.mk", "include $(HOME)/code/common/rules.mk"])
def test_a_path_in_the_home_folder_is_readable_only_once_trusted(in_home, text):
    common = neighbour(in_home.parent)
    commit(in_home, {"Makefile": text})
    assert f"Makefile: path = {common}/rules.mk" in refusal(*ONE_TASK)
    assert common in readable(in_home, allow_read=[common])
    trust()
    commit(in_home, {"Makefile": f"VERSION = 2\n{text}"})
    assert readable(in_home) == [common / "rules.mk"]


def test_a_link_into_the_home_folder_needs_trust_by_where_it_really_leads(repo, home, tmp_path):
    (home / ".ssh").mkdir()
    (tmp_path / "innocent").symlink_to(home / ".ssh")
    (repo / "keys").symlink_to("../innocent")
    commit(repo, {})
    assert f"keys: path = {home}/.ssh" in refusal(*ONE_TASK)


def test_a_dependency_of_a_path_dependency_is_followed(in_home):
    common, deeper = neighbour(in_home.parent), neighbour(in_home.parent / "deeper")
    (common / "Cargo.toml").write_text('deeper = { path = "../deeper/common" }')
    commit(in_home, {"Cargo.toml": 'common = { path = "../common" }'})
    assert lacking() == [("Cargo.toml", "path")] * 2
    trust()
    assert readable(in_home) == [common, deeper]


def test_a_socket_in_the_temp_folder_needs_trust(repo, tmp_path, monkeypatch):
    monkeypatch.setattr("fanfold.trust.paths._TEMP", tmp_path)
    commit(repo, {"Makefile": "DB = ../common"})
    with chdir(neighbour(tmp_path)), socket.socket(socket.AF_UNIX) as listener:
        listener.bind("db")
    assert lacking() == [("Makefile", "path")]


def test_a_container_is_given_no_outside_path_without_trust(repo, tmp_path):
    common = neighbour(tmp_path)
    commit(repo, {"Makefile": "include ../common/rules.mk"})
    with pytest.raises(UsageError, match="Makefile: path"):
        readable(repo, isolation="container")
    trust()
    assert readable(repo, isolation="container") == [common / "rules.mk"]


@pytest.mark.thorough
def test_a_check_reads_a_trusted_neighbour(in_home):
    neighbour(in_home.parent)
    (in_home / "shared").symlink_to(in_home.parent / "common")
    commit(in_home, {})
    trust()
    assert report("run", "-t", "touch a", "--worker", "shell", "--check", "cat shared/rules.mk")["verified"]
