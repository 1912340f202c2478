import pytest

from fanfold.roles import catalog, search_paths


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working folder, with as much of a repository as marks its top."""
    folder = tmp_path / "project"
    (folder / ".git").mkdir(parents=True)
    (folder / ".git/HEAD").touch()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(search_paths, "ORGANISATION", tmp_path / "organisation")
    for variable in ("GEMINI_CLI_HOME", "COPILOT_HOME"):
        monkeypatch.delenv(variable, raising=False)
    return folder


@pytest.fixture
def save(project):
    def write(name, content):
        path = project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def role(project, save):
    """The role of a file with this frontmatter, whose first line is the file's third."""

    def read(keys, file="x.md"):
        path = save(f".claude/agents/{file}", f"---\nname: x\n{keys}\n---\nDo it.\n")
        try:
            return catalog.load(project).find("x")
        finally:
            path.unlink()

    return read
