"""What both kinds of guest do beyond the conformance suite. Each test uses one guest for many things."""

import asyncio
import os
import tempfile

import pytest

from fanfold.core.errors import UsageError
from fanfold.core.protocols import Grants, IsolationOptions, Needs
from fanfold.core.text import Capture


async def sh(place, script, *args, **given):
    output = Capture()
    code = await place.run(["sh", "-c", script, "sh", *map(str, args)], stdout=output.write, **given)
    return code, output.text()


class SharedGuestTests:
    async def test_a_guest_is_like_a_shell_here_but_sees_only_what_it_is_given(
        self, build, tmp_path, monkeypatch
    ):
        root, scratch = tmp_path / 'a, "b" c', tmp_path / "scratch, too"
        (root / "records").mkdir(parents=True)
        (root / "records/log").write_text("private")
        (root / "key").write_text("private")
        scratch.mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(scratch))
        monkeypatch.setenv("OF_THE_HOST", "private")
        monkeypatch.setenv("http_proxy", "private")
        grants = Grants(hidden=(root / "records", root / "key"), env={"TOKEN": "granted-value"})
        async with build(IsolationOptions()).open(root, root, grants) as place:
            assert not list(scratch.iterdir())  # Nothing starts before the first command.
            _, seen = await sh(place, "env; cat key records/log")
            assert "TOKEN=granted-value" in seen
            assert "private" not in seen
            _, images = await sh(place, 'echo "$PATH"')
            given = {"PATH": f"/hosts/bin:{root}/bin"}
            assert await sh(place, 'echo "$PATH"', env=given) == (0, f"{root}/bin:{images}")
            assert [place.may_read(root / name) for name in ("key", "records/log", "x")] == [
                False,
                False,
                True,
            ]

            assert await sh(place, "echo kept >/tmp/note; echo >mine") == (0, "")
            assert await sh(place, "cat /tmp/note") == (0, "kept\n")
            assert (root / "mine").stat().st_uid == os.getuid()
            assert await sh(place, "echo 1; echo 2 >/dev/stderr; echo 3 >/dev/stdout") == (0, "1\n2\n3\n")
            assert await sh(place, "exit 137") == (137, "")
            assert (await sh(place, "kill 0"))[0] == -15
            assert await sh(place, 'echo "${#1}"', "x" * 100_000) == (0, "100000\n")
            assert (await sh(place, "true", "a\0b"))[0] == 127
            assert (await sh(place, "true", env={"a;b": "c"}))[0] == 127

            code, said = await sh(place, "kill -KILL -1; sleep 60")
            assert code == -9
            assert said.startswith("fanfold: the ") and "was lost" in said
        assert not list(scratch.iterdir())

    async def test_a_limit_ends_the_command_and_is_named(self, build, tmp_path):
        isolation = build(IsolationOptions(memory=self.memory, cpus=1, cpu_time=self.cpu_time))
        notices = " ".join((await isolation.prepare(Needs())).notices)
        async with isolation.open(tmp_path, tmp_path) as place:
            code, said = await sh(place, "while :; do :; done")
            assert code == -24
            assert said.startswith("fanfold: ") and "--cpu-time" in said
            code, said = await sh(place, f"exec dd if=/dev/zero of=/dev/null count=1 bs={self.too_much}")
            if "--memory" in notices:
                assert code == 0
            else:
                assert code == -9
                assert said.startswith("fanfold: ") and "--memory" in said
            assert await sh(place, "kill -KILL $$") == (-9, "")

    async def test_cancelling_a_start_leaves_nothing(self, build, tmp_path, monkeypatch):
        (scratch := tmp_path / "scratch").mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(scratch))
        async with build(IsolationOptions()).open(tmp_path, tmp_path) as place:
            starting = asyncio.create_task(sh(place, "sleep 60"))
            while not list(scratch.glob("*/exchange/*")):
                await asyncio.sleep(0.005)
            starting.cancel()
            await asyncio.wait([starting])
        assert starting.cancelled()
        assert not list(scratch.iterdir())

    async def test_an_agent_cli_is_refused(self, build):
        with pytest.raises(UsageError, match=r"claude cannot run .* --worker native, or --isolation sandbox"):
            await build(IsolationOptions()).prepare(Needs(program="/opt/bin/claude"))
