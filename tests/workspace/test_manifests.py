"""What a change to a manifest calls for, whatever the file holds."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fanfold.workspace import builds, python_requirements
from fanfold.workspace.nodejs import NodePackages
from fanfold.workspace.python import Environment
from tests.workspace.projects import write

VALUES = st.recursive(
    st.none() | st.integers() | st.sampled_from(["build", "dist/a.js", "a", "b", ""]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["build", "a", "b"]), inner),
    max_leaves=4,
)
MANIFESTS = st.dictionaries(st.sampled_from(["name", "main", "exports", "scripts", "dependencies"]), VALUES)
PYPROJECT = '[project]\nname = "shop"\ndependencies = [{}]\n[project.optional-dependencies]\ndocs = [{}]\n'


def python_steps(folder, name, old, new):
    write(
        folder, {f".venv/lib/python3.11/site-packages/{n}-1.dist-info/METADATA": "" for n in ("rates", "six")}
    )
    (folder / name).write_bytes(old)
    found = python_requirements.steps(
        Environment(folder / ".venv"), folder, [name], lambda _: new, "pip {}".format
    )
    return [step.command for step in found]


@pytest.mark.parametrize(
    "dependencies, docs, commands",
    [
        ('"rates", "six"', '"sphinx", "furo"', []),
        ('"rates", "six", "colors>=2"', '"sphinx"', ["pip install 'colors>=2' rates six"]),
        ('"Rates"', '"sphinx"', ["pip uninstall six", "pip install Rates"]),
        ('"rates", "six", "--index-url=x"', '"sphinx"', []),
    ],
    ids=["a group that is not installed", "added", "dropped", "an option"],
)
def test_an_environment_follows_the_groups_that_the_user_installed(tmp_path, dependencies, docs, commands):
    old, new = PYPROJECT.format('"rates", "six"', '"sphinx"'), PYPROJECT.format(dependencies, docs)
    assert python_steps(tmp_path, "pyproject.toml", old.encode(), new.encode()) == commands


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_of_requirements_is_read_however_it_was_saved(tmp_path, encoding):
    old, new = ("# Ours\r\nrates\r\n\r\nsix==1\r\n".encode(encoding), "rates  # Needed\r\n".encode(encoding))
    expected = ["pip uninstall six", "pip install -r requirements.txt"]
    assert python_steps(tmp_path, "requirements.txt", old, new) == expected


def packages(folder, **manifests):
    write(folder, {f"packages/{name}/package.json": json.dumps(keys) for name, keys in manifests.items()})
    (folder / "node_modules").mkdir(exist_ok=True)
    for name in manifests:
        if not (link := folder / "node_modules" / name).exists():
            link.symlink_to(f"../packages/{name}")
    return NodePackages(
        folder, ["node_modules"], [f"packages/{name}/dist" for name in manifests], lambda words: []
    )


@pytest.mark.parametrize(
    "changed, built",
    [
        ("packages/base/src/a.js", ["base", "app"]),
        ("packages/app/src/a.js", ["app"]),
        ("tsconfig.json", ["base", "app"]),
        ("README.md", []),
    ],
)
def test_a_change_builds_its_package_and_then_those_that_depend_on_it(tmp_path, changed, built):
    scripts = {"scripts": {"build": "tsc"}}
    found = packages(
        tmp_path,
        app={"name": "app", "dependencies": {"base": "1"}, **scripts},
        base={"name": "base", **scripts},
    )
    due = builds.outdated(found.builds, [changed])
    assert [build.step.folder for build in due] == [f"packages/{name}" for name in built]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(MANIFESTS, MANIFESTS)
def test_each_generated_folder_is_built_or_known_to_lack_a_build(tmp_path, a, b):
    found = packages(tmp_path, a=a, b=b)
    outputs = [path for build in found.builds for path in build.outputs]
    assert sorted([*outputs, *found.unbuildable]) == ["packages/a/dist", "packages/b/dist"]
