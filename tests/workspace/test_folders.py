"""Tools find a tree as they find the checkout: its path, /tmp, the home folder, git and PATH."""

import os
import socket

from tests.repos import commit, git
from tests.running import fanfold
from tests.workspace.projects import SANDBOXES, assert_judged, outcomes, requires, sh, under, write

JAVA = """\
public class Temp {
    public static void main(String[] args) throws Exception {
        java.io.File.createTempFile("shop", null).delete();
        java.nio.file.Files.delete(java.nio.file.Files.createTempFile("shop", null));
    }
}
"""


def each_lands(run, commands, *flags, **options):
    """Runs each command as a task of its own."""
    tasks = {name: f"{command} && touch {name}.done" for name, command in commands.items()}
    result = run(tasks, *flags, **options)
    assert outcomes(result) == dict.fromkeys(tasks, "landed")
    return result


@under(*SANDBOXES, quick=SANDBOXES)
def test_the_home_and_temp_folders_can_be_written_and_the_real_ones_do_not_change(
    run, home, in_tmp, outside, backend, monkeypatch
):
    monkeypatch.setenv("CLAUDE_CODE_TMPDIR", str(outside))
    monkeypatch.setenv("TMPPREFIX", str(outside / "zsh"))
    commands = {
        "home": 'echo 1 > "$HOME/.toolrc" && mkdir -p ~/.config/tool ~/.cache/tool && grep -q 1 ~/.toolrc',
        "temp": 'rm "$(mktemp)" && touch "$CLAUDE_CODE_TMPDIR/a" "$TMPPREFIX"',
    }
    if backend == "bubblewrap":
        commands["tmp"] = f"mkdir -p {in_tmp} && touch {in_tmp}/made"
    else:
        commands["tmp"] = f"! touch {in_tmp}/made"
    each_lands(run, commands, check=" && ".join(commands.values()))
    assert not [name for name in (".toolrc", ".config/tool", ".cache/tool") if (home / name).exists()]
    assert not [*in_tmp.iterdir()]


@under(*SANDBOXES)
def test_temp_files_work_in_programs_that_ignore_tmpdir(run, repo, backend):
    requires("java", "zsh", "cc")
    files = {
        "Temp.java": JAVA,
        "temp.c": "#include <stdio.h>\nint main(void) { return !tmpfile(); }\n",
        "write.zsh": "cat > README.md <<END\nrewritten\nEND\n",
    }
    commit(repo, files)
    commands = {"java": "java Temp.java", "zsh": "zsh write.zsh"}
    if backend == "bubblewrap":
        commands["c"] = "mkdir build && cc -o build/temp temp.c && build/temp"
    result = each_lands(run, commands)
    assert git(repo, "show", f"{result['branch']}:README.md") == "rewritten"


@under("bubblewrap", quick=["bubblewrap"])
def test_a_tree_has_the_checkouts_path(run, repo):
    commit(repo, {"v1/file": ""})
    here = f'test "$(pwd -P)" = {repo} && test "$(git rev-parse --show-toplevel)" = {repo}'
    commands = {"path": here, "link": 'ln -s "$PWD/v1" current', "absolute": f"echo new > {repo}/written"}
    result = each_lands(run, commands, check=here)
    assert git(repo, "show", f"{result['branch']}:current") == "v1"
    assert git(repo, "show", f"{result['branch']}:written") == "new" and not (repo / "written").exists()


@under(*SANDBOXES)
def test_a_linter_that_skips_dotted_folders_still_sees_the_files(run, repo):
    lint = """! find "$(pwd -P)" -name '*.txt' ! -path '*/.*' | xargs -r cat | grep TODO"""
    result = run({"good": "echo fine > a.txt", "bug": "echo TODO > b.txt"}, check=lint)
    assert_judged(result, landed=["good"], turned_away=["bug"])


@under(*SANDBOXES)
def test_a_tree_has_the_checkouts_name(run):
    each_lands(run, {"name": 'test "$(basename "$(pwd -P)")" = shop'})


@under(*SANDBOXES)
def test_what_a_setup_keeps_in_git_is_there_for_every_check(run):
    setup = "git config shop.ready yes && touch .git/stamp"
    each_lands(run, {"a": "true", "b": "true"}, setup=setup, check="git config shop.ready && rm .git/stamp")


@under(*SANDBOXES)
def test_a_sibling_folder_outside_the_home_is_found(run, repo, outside, monkeypatch):
    commit(repo, {"Makefile": "include ../common/rules.mk\n"})
    write(outside, {"work/common/rules.mk": "test:\n\tgrep -qx hello README.md\n"})
    monkeypatch.chdir(repo.rename(outside / "work/shop"))
    result = run({"good": "make test && touch notes", "bug": "echo bye > README.md"}, check="make test")
    assert_judged(result, landed=["good"], turned_away=["bug"])


@under(*SANDBOXES, as_root=True)
def test_a_sibling_folder_in_the_home_is_found_once_it_is_trusted(run, repo):
    commit(repo, {"Makefile": "include ../common/rules.mk\n"})
    write(repo.parent, {"common/rules.mk": "test:\n\tgrep -qx hello README.md\n", "other/notes": ""})
    tasks = {"good": "make test && ! cat ../other/notes && touch notes", "bug": "echo bye > README.md"}
    message = run(tasks, check="make test", may_refuse=True)["error"]["message"]
    assert "common" in message and "fanfold trust" in message
    fanfold("trust", "--yes")
    assert_judged(run(tasks, check="make test"), landed=["good"], turned_away=["bug"])


@under(*SANDBOXES)
def test_tools_find_the_state_that_they_keep_in_git(run, repo):
    sh("git tag -am v1 v1 && git remote add origin https://git.localhost/acme/shop.git")
    sh("git update-ref refs/remotes/origin/main HEAD && git config shop.flavor plain")
    sh("git config --global shop.editor ed")
    write(repo, {".git/tool/state": "ready\n", ".git/git-crypt/keys/default": "key"})
    commands = {
        "describe": "git describe | grep -q v1",
        "upstream": "git merge-base origin/main HEAD",
        "remote": "git remote get-url origin | grep -q acme/shop",
        "config": "git config shop.flavor && git config shop.editor",
        "keys": "! test -e .git/git-crypt",
        "state": 'grep -q ready "$(git rev-parse --git-dir)/tool/state"',
    }
    each_lands(run, commands)


@under(*SANDBOXES)
def test_programs_are_found_wherever_path_says(run, repo, home, in_tmp, monkeypatch):
    folders = {"odd": home / "odd/place/bin", "temporary": in_tmp / "bin", "ignored": repo / "build/bin"}
    for name, folder in folders.items():
        write(folder, {name: "#!/bin/sh\n"}, mode=0o755)
        monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    write(
        home,
        {"apps/linked-1.0/bin/linked": '#!/bin/sh\ncat "$(dirname "$(readlink -f "$0")")/../lib/data"\n'},
        0o755,
    )
    write(home, {"apps/linked-1.0/lib/data": ""})
    (folders["odd"] / "linked").symlink_to(home / "apps/linked-1.0/bin/linked")
    each_lands(run, {name: name for name in [*folders, "linked"]})


@under(*SANDBOXES, as_root=True)
def test_a_toolchain_in_the_home_has_its_settings_and_caches_but_not_its_login(run, home, monkeypatch):
    files = (".cargo/config.toml", ".cargo/registry/cache/rates.crate", ".rustup/settings.toml")
    write(home, dict.fromkeys([*files, ".cargo/credentials.toml"], "# present\n"))
    write(home, {".cargo/bin/cargo": "#!/bin/sh\n"}, mode=0o755)
    monkeypatch.setenv("PATH", str(home / ".cargo/bin"), prepend=os.pathsep)
    cargo = "${CARGO_HOME:-$HOME/.cargo}"
    commands = {
        "program": "cargo",
        "settings": f"grep -q present {cargo}/config.toml",
        "versions": "grep -q present ${RUSTUP_HOME:-$HOME/.rustup}/settings.toml",
        "cache": f"grep -q present {cargo}/registry/cache/rates.crate && touch {cargo}/registry/cache/new",
        "login": f"! grep -q present {cargo}/credentials.toml {home}/.cargo/credentials.toml",
    }
    each_lands(run, commands)
    assert not (home / ".cargo/registry/cache/new").exists()


@under(*SANDBOXES, as_root=True)
def test_a_hidden_file_that_the_base_needs_is_named_and_allow_read_shows_it(run, home):
    write(home, {"data/prices.csv": "5\n", "private/diary": "5\n"})
    check = f"cat {home}/data/prices.csv"
    result = run({"good": "touch notes"}, check=check, may_refuse=True)
    assert "error" in result, outcomes(result)
    assert f"--allow-read {home}/data" in result["error"]["message"].replace("~", str(home))
    commands = {"reads": check, "others": f"! grep 5 {home}/private/diary"}
    commands["writes"] = f"{{ echo 6 > {home}/data/prices.csv; true; }}"
    each_lands(run, commands, "--allow-read", home / "data", check=check)
    assert (home / "data/prices.csv").read_text() == "5\n"


@under(*SANDBOXES)
def test_an_ignored_file_that_the_base_needs_is_named(run, repo):
    write(repo, {".env": "MODE=test\n"})
    tasks, check = {"good": "touch notes"}, ". ./.env"
    message = run(tasks, check=check, may_refuse=True)["error"]["message"]
    assert [line for line in message.splitlines() if ".env" in line and ".worktreeinclude" in line], message
    write(repo, {".worktreeinclude": ".env\n"})
    assert_judged(run(tasks, check=check), landed=["good"])


@under("bubblewrap")
def test_a_hidden_socket_that_the_base_needs_is_named_and_the_option_opens_it(run, in_tmp):
    path = in_tmp / "database.sock"
    connect = f"import socket; socket.socket(socket.AF_UNIX).connect('{path}')"
    tasks, check = {"good": "touch notes"}, f'python3 -c "{connect}"'
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(path))
        server.listen(64)
        result = run(tasks, check=check, may_refuse=True)
        assert "error" in result, outcomes(result)
        message = result["error"]["message"]
        options = [option for option in ("--allow-read", "--allow-write") if f"{option} {in_tmp}" in message]
        assert options, message
        assert_judged(run(tasks, options[0], path, check=check), landed=["good"])
