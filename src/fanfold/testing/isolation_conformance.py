"""What every `Isolation` must do, as tests. It needs pytest and pytest-asyncio.

A place may be a container or a virtual machine with only busybox in it. So commands are plain `sh`, what
they do is seen through files in the root, and each test checks many things in few places.
"""

import asyncio
import os
import pickle
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import pytest

from fanfold.core.errors import UsageError
from fanfold.core.protocols import Grants, Isolation, IsolationOptions, Needs, Place
from fanfold.core.text import Capture

__all__ = ["IsolationConformance"]

Build = Callable[[IsolationOptions], Isolation]

_TIMEOUT = 120
# Bounded, so that a failed test leaves nothing for long.
_HEARTBEAT = 'i=0; while [ $i -lt 3000 ]; do echo >> "$1"; sleep 0.05; i=$((i + 1)); done'
_BACKGROUND = (
    "sh beat {0}-plain & (trap '' TERM; exec sh beat {0}-stubborn) & (setsid sh beat {0}-escaped &); "
)
_COORDINATOR = """
import asyncio, pathlib, pickle, sys
from fanfold.core.protocols import Needs

async def main(isolation, root):
    await isolation.prepare(Needs())
    async with isolation.open(root, root) as place:
        await place.run(["sh", "-c", sys.argv[1]], stdout=sys.stderr.buffer.write)
        await place.run(["sh", "-c", sys.argv[2]], stdout=sys.stderr.buffer.write)

asyncio.run(main(pickle.load(sys.stdin.buffer), pathlib.Path.cwd()))
"""


async def _sh(place: Place, script: str, *args: object, **given: Any) -> tuple[int, str]:
    output = Capture()
    code = await place.run(["sh", "-c", script, "sh", *map(str, args)], stdout=output.write, **given)
    return code, output.text()


async def _until(condition: Callable[[], object]) -> None:
    async with asyncio.timeout(_TIMEOUT):
        while not condition():
            await asyncio.sleep(0.02)


def _beats(root: Path, *groups: str) -> list[int]:
    files = [root / f"{group}-{kind}" for group in groups for kind in ("plain", "stubborn", "escaped")]
    return [file.stat().st_size if file.exists() else 0 for file in files]


async def _beating(root: Path, *groups: str) -> None:
    before = _beats(root, *groups)
    await _until(lambda: all(now > then for now, then in zip(_beats(root, *groups), before, strict=True)))


async def _still(root: Path, *groups: str) -> bool:
    """Whether the background processes stay silent during six heartbeats of the `stranger` process."""
    before, clock = _beats(root, *groups), root / "stranger"
    start = clock.stat().st_size
    await _until(lambda: clock.stat().st_size >= start + 6)
    return _beats(root, *groups) == before


@asynccontextmanager
async def _prepared(isolation: Isolation, *, confining: bool = False) -> AsyncIterator[Isolation]:
    try:
        guarantee = await isolation.prepare(Needs())
        assert guarantee.description
        if confining and not guarantee.confines_writes:
            pytest.skip("This isolation does not confine writes.")
        yield isolation
    finally:
        if close := getattr(isolation, "aclose", None):
            await close()


@pytest.mark.asyncio
class IsolationConformance:
    """Subclass it as `TestSomething`, with a fixture `build` that gives a function of `IsolationOptions`.

    That function, often the class itself, returns a new isolation. One test pickles the isolation, before
    `prepare`, to use it in a coordinator that it can kill.
    """

    shares_loopback = True
    """Whether a command that has the network reaches this machine's 127.0.0.1."""

    @pytest.fixture
    def root(self, tmp_path: Path) -> Path:
        root = tmp_path.resolve() / "the tree"
        (root / "sub").mkdir(parents=True)
        (root / "beat").write_text(_HEARTBEAT)
        return root

    @pytest.fixture
    def stranger(self, root: Path) -> Iterator[None]:
        """An unrelated process in the agent's folder, which must survive."""
        (root / "stranger").touch()
        with subprocess.Popen(["sh", "beat", "stranger"], cwd=root) as process:
            yield
            survived = process.poll() is None
            process.kill()
        assert survived

    async def test_commands_get_their_input_and_give_their_output(self, build: Build, root: Path) -> None:
        grants = Grants(env={"GRANTED": "g", "REPLACED": "old", "DROPPED": "d"})
        async with (
            _prepared(build(IsolationOptions())) as isolation,
            isolation.open(root, root / "sub", grants) as place,
        ):
            assert (place.root, place.folder) == (root, root / "sub")
            assert await _sh(place, "pwd; echo made > ../made") == (0, f"{root}/sub\n")
            assert (root / "made").read_text() == "made\n"
            assert place.may_read(root / "made")

            awkward = ["", "a b", "'\"$HOME`x`\\", "two\nlines", "답", "-n"]
            assert await _sh(place, 'printf "%s|" "$@"', *awkward) == (0, "|".join(awkward) + "|")
            env = {"REPLACED": "new 'value'\n$x", "DROPPED": None}
            shown = await _sh(place, 'echo "$GRANTED $REPLACED ${DROPPED-unset}"', env=env)
            assert shown == (0, "g new 'value'\n$x unset\n")
            assert await _sh(place, 'echo "$REPLACED $DROPPED"') == (0, "old d\n")

            data, out, err = bytes(range(256)) * 1024, bytearray(), bytearray()
            argv = ["sh", "-c", "cat; echo aside >&2"]
            assert await place.run(argv, stdout=out.extend, stderr=err.extend, stdin=data) == 0
            assert (out == data, bytes(err)) == (True, b"aside\n")
            assert await _sh(place, "cat") == (0, "")
            assert await _sh(place, "true", stdin=data) == (0, "")
            assert await _sh(place, "echo 1; echo 2 >&2; echo 3; exit 3") == (3, "1\n2\n3\n")

            assert (await _sh(place, "kill -SEGV $$"))[0] == -11
            assert (await _sh(place, "kill -KILL $$"))[0] == -9
            assert await _sh(place, "yes | head -n 1") == (0, "y\n")
            assert await place.run(["no-such-program"], stdout=out.extend) == 127

            own = Capture()
            assert await place.run([sys.executable, "-c", "print(6 * 7)"], stdout=own.write, own=True) == 0
            assert own.text() == "42\n"

            heard = Capture()
            argv = ["sh", "-c", "echo early; until [ -e ../go ]; do sleep 0.05; done"]
            async with asyncio.TaskGroup() as group:
                waiting = group.create_task(place.run(argv, stdout=heard.write))
                await _until(lambda: heard.text() == "early\n")
                for code, text in await asyncio.gather(*(_sh(place, "seq 20000") for _ in range(4))):
                    assert (code, text.split()) == (0, [str(n + 1) for n in range(20_000)])
                (root / "go").touch()
            assert waiting.result() == 0

    async def test_input_streams_or_is_refused(self, build: Build, root: Path) -> None:
        heard, data = bytearray(), bytes(range(256)) * 4096

        async def turns() -> AsyncIterator[bytes]:
            yield b"ping\n"
            await _until(lambda: heard == b"got ping\n")
            yield data

        async def endless() -> AsyncIterator[bytes]:
            while True:
                yield data

        async with _prepared(build(IsolationOptions())) as isolation, isolation.open(root, root) as place:
            argv = ["sh", "-c", 'read -r word; echo "got $word"; cat; echo closed']
            code = await place.run(argv, stdout=heard.extend, stdin=turns())
            if not (await isolation.prepare(Needs())).converses:
                assert (code, heard.startswith(b"fanfold: ")) == (127, True)
                return
            assert (code, heard == b"got ping\n" + data + b"closed\n") == (0, True)
            assert await _sh(place, "exit 4", stdin=endless()) == (4, "")

    @pytest.mark.thorough
    @pytest.mark.usefixtures("stranger")
    async def test_nothing_outlives_a_cancelled_command_or_its_place(self, build: Build, root: Path) -> None:
        async with _prepared(build(IsolationOptions())) as isolation:
            async with isolation.open(root, root) as place:
                assert (await _sh(place, _BACKGROUND.format("left")))[0] == 0
                going = asyncio.create_task(_sh(place, _BACKGROUND.format("cancelled") + "sleep 300"))
                try:
                    await _beating(root, "left", "cancelled")
                finally:
                    going.cancel()
                    await asyncio.wait([going])
                assert going.cancelled()
                assert await _still(root, "cancelled")
                assert await _sh(place, "echo usable") == (0, "usable\n")
                await _beating(root, "left")  # A server started by one command is there for the next.
            assert await _still(root, "left")

    @pytest.mark.thorough
    @pytest.mark.usefixtures("stranger")
    async def test_nothing_outlives_a_killed_coordinator(self, build: Build, root: Path) -> None:
        scripts = [_BACKGROUND.format("left"), _BACKGROUND.format("running") + "sleep 300"]
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        isolation = pickle.dumps(build(IsolationOptions()))
        coordinator = await asyncio.create_subprocess_exec(
            sys.executable, "-c", _COORDINATOR, *scripts, cwd=root, env=env, stdin=subprocess.PIPE
        )
        try:
            assert coordinator.stdin
            coordinator.stdin.write(isolation)
            coordinator.stdin.close()
            await _until(lambda: coordinator.returncode is not None or all(_beats(root, "left", "running")))
            assert coordinator.returncode is None
        finally:
            if coordinator.returncode is None:
                coordinator.kill()
            await coordinator.wait()
        async with asyncio.timeout(30):
            while not await _still(root, "left", "running"):
                pass

    async def test_only_what_is_granted_can_be_written_or_read(self, build: Build, root: Path) -> None:
        names = ("temp", "allowed", "objects", "hidden", "outside")
        temp, allowed, objects, hidden, outside = folders = [root.parent / name for name in names]
        for folder in folders:
            folder.mkdir()
            (folder / "old").write_text(f"in {folder.name}")
        (root / "way out").symlink_to(outside)
        grants = Grants(writable=(temp,), readable=(objects,), hidden=(hidden,))
        async with (
            _prepared(build(IsolationOptions(allow_write=(allowed,))), confining=True) as isolation,
            isolation.open(root, root / "sub", grants) as place,
        ):
            for folder in (root, temp, allowed):
                assert await _sh(place, 'echo x > "$1/new"', folder) == (0, "")
                assert (folder / "new").exists()
            # Only this machine's files count: a container may have a folder of its own at such a path.
            spoil = 'for f; do echo x > "$f/new"; echo x >> "$f/old"; mv "$f/old" "$f/moved"; done'
            await _sh(place, spoil, objects, hidden, outside, root / "way out")
            for folder in (objects, hidden, outside):
                assert {file.name: file.read_text() for file in folder.iterdir()} == {
                    "old": f"in {folder.name}"
                }
            for folder in folders:
                _, text = await _sh(place, 'cat "$1/old"', folder)
                could = text == f"in {folder.name}"
                assert place.may_read(folder / "old") == could, folder
                assert folder == outside or could == (folder != hidden), folder

    async def test_a_read_only_root_stays_as_it_is(self, build: Build, root: Path) -> None:
        temp = root.parent / "temp"
        temp.mkdir()
        async with (
            _prepared(build(IsolationOptions()), confining=True) as isolation,
            isolation.open(root, root, Grants(read_only=True, writable=(temp,))) as place,
        ):
            assert await _sh(place, 'cat beat > "$1/copy"', temp) == (0, "")
            for script in ("echo x > new", "echo x >> beat", "rm -f beat", "rmdir sub"):
                assert (await _sh(place, script))[0] != 0
        assert sorted(file.name for file in root.iterdir()) == ["beat", "sub"]
        assert (root / "beat").read_text() == (temp / "copy").read_text() == _HEARTBEAT

    async def test_no_network_is_enforced_or_refused(self, build: Build, root: Path) -> None:
        async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            await reader.readuntil(b"\r\n\r\n")
            writer.write(b"HTTP/1.0 200 OK\r\nContent-Length: 7\r\n\r\nreached")
            writer.close()

        async def reaches(isolation: Isolation, url: str) -> bool:
            fetch = 'if command -v curl; then curl -sm 20 "$1"; else command -v wget && wget -qO- "$1"; fi'
            direct = dict.fromkeys(("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"))
            async with isolation.open(root, root) as place:
                _, text = await _sh(place, fetch, url, env=direct)
            assert "curl" in text or "wget" in text, "This test needs curl or wget in the place."
            return "reached" in text

        async with _prepared(build(IsolationOptions())) as plain:
            if not (await plain.prepare(Needs())).confines_writes:
                with pytest.raises(UsageError, match="--no-network"):
                    await build(IsolationOptions(no_network=True)).prepare(Needs())
                return
            async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
                url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/"
                assert not self.shares_loopback or await reaches(plain, url)
                async with _prepared(build(IsolationOptions(no_network=True))) as cut_off:
                    assert not await reaches(cut_off, url)
