"""A Node monorepo runs with the `node_modules` that the user has, on the tree's own packages."""

import json

import pytest

from tests.repos import commit
from tests.running import checkout
from tests.workspace.projects import SANDBOXES, assert_judged, requires, sh, under, write

CHECK = "node --test packages/app"
BREAK = "sed -i 's/price [*]/price +/' packages/prices/src/index.js"
EXTEND = (
    "echo 'exports.tax = 5' >> packages/prices/src/index.js && "
    """echo 'require("assert").equal(require("prices").tax, 5)' > packages/app/tax.test.js"""
)


def manifest(name, **keys):
    return json.dumps({"name": name, "version": "1.0.0", **keys}, indent=2) + "\n"


@pytest.fixture
def monorepo(run, repo, home, outside):
    """`monorepo(main)` installs `app`, whose tests use `prices` through its file `main`."""
    requires("npm")
    write(home, {".npmrc": "offline=true\naudit=false\nfund=false\nupdate-notifier=false\n"})
    (repo / "vendor").mkdir()
    for name in ("rates", "colors"):
        write(
            outside / name,
            {"package/package.json": manifest(name), "package/index.js": "exports.value = 3\n"},
        )
        sh(f"tar -C {outside / name} -cf vendor/{name}.tar package")

    def install(main):
        build = {"build": "mkdir -p dist && cp src/*.js dist"} if main.startswith("dist") else {}
        files = {
            "package.json": manifest(
                "shop", workspaces=["packages/*"], dependencies={"rates": "file:vendor/rates.tar"}
            ),
            "packages/prices/package.json": manifest("prices", main=main, scripts=build),
            "packages/prices/src/index.js": 'exports.total = (price) => price * require("rates").value\n',
            "packages/app/package.json": manifest("app", dependencies={"prices": "1.0.0"}),
            "packages/app/total.test.js": 'require("assert").equal(require("prices").total(5), 15)\n',
        }
        write(repo, files)
        sh("npm install" + (" && npm run build -w prices" if build else ""))
        commit(repo, {})

    return install


@under(*SANDBOXES)
def test_linked_workspaces_lead_to_the_trees_packages(run, repo, monorepo):
    monorepo("src/index.js")
    before = checkout(repo)
    own = f"{BREAK} && ! {CHECK} && git checkout -q . && {CHECK} && touch node_modules/rates/new notes"
    result = run({"good": EXTEND, "bug": BREAK, "own": own}, check=CHECK)
    assert_judged(result, landed=["good", "own"], turned_away=["bug"])
    assert checkout(repo) == before


@under(*SANDBOXES, quick=["bubblewrap"])
def test_a_workspace_is_built_again_when_its_sources_change(run, repo, monorepo):
    monorepo("dist/index.js")
    before = checkout(repo)
    result = run({"good": EXTEND, "bug": BREAK, "own": f"{CHECK} && touch notes"}, check=CHECK)
    assert_judged(result, landed=["good", "own"], turned_away=["bug"])
    assert checkout(repo) == before


@under(*SANDBOXES)
def test_a_workspaces_output_does_not_outlive_its_source(run, repo, monorepo):
    write(
        repo, {"packages/prices/src/old.js": "", "packages/app/old.test.js": 'require("prices/dist/old")\n'}
    )
    monorepo("dist/index.js")
    result = run({"good": EXTEND, "deletes": "rm packages/prices/src/old.js"}, check=CHECK)
    assert_judged(result, landed=["good"], turned_away=["deletes"])


@under(*SANDBOXES)
def test_output_that_the_user_built_from_uncommitted_edits_is_not_trusted(run, repo, monorepo):
    monorepo("dist/index.js")
    sh("echo 'exports.draft = 1' >> packages/prices/src/index.js && npm run build -w prices")
    uses = """echo 'require("assert")(require("prices").draft)' > packages/app/draft.test.js"""
    assert_judged(
        run({"good": "touch notes", "bug": uses}, check=CHECK), landed=["good"], turned_away=["bug"]
    )


@under(*SANDBOXES)
def test_the_check_gets_the_packages_that_the_manifest_describes(run, repo, monorepo):
    monorepo("src/index.js")
    uses = """echo 'require("colors")' > packages/app/colors.test.js"""
    wrong = {
        "drops": "npm uninstall --package-lock-only rates",
        "undeclared": f"npm install --no-save ./vendor/colors.tar && {uses}",
    }
    assert_judged(run(wrong, check=CHECK), turned_away=wrong)
    adds = f"npm install --package-lock-only ./vendor/colors.tar && {uses}"
    assert_judged(run({"adds": adds}, check=CHECK), landed=["adds"])
    assert not (repo / "node_modules/colors").exists()
