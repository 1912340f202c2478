import asyncio
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from fanfold.core.errors import UsageError
from fanfold.core.protocols import IsolationOptions, Needs
from fanfold.isolation.container import ContainerIsolation, command_line, unenforced
from fanfold.isolation.guest.mounts import Mount
from fanfold.testing.isolation_conformance import IsolationConformance
from tests.images import container_options as container_options
from tests.isolation.guest.shared_tests import SharedGuestTests, sh

COORDINATOR = """
import asyncio, pathlib, sys
from fanfold.core.protocols import IsolationOptions
from fanfold.isolation.container import ContainerIsolation

async def main(root):
    async with ContainerIsolation(IsolationOptions(image=sys.argv[1])).open(root, root) as place:
        await place.run(["sh", "-c", "echo >up; sleep 100"], stdout=print)

asyncio.run(main(pathlib.Path.cwd()))
"""


@pytest.fixture
def build(container_options):
    return lambda options: ContainerIsolation(replace(options, **container_options))


def containers_of(folder):
    listing = ["podman", "ps", "--all", "--no-trunc", "--format={{.Mounts}}"]
    return subprocess.check_output(listing, text=True).count(str(folder))


@pytest.mark.thorough
class TestContainer(IsolationConformance, SharedGuestTests):
    memory, too_much, cpu_time = 32 * 2**20, "100M", 1

    async def test_a_place_has_one_container_without_privileges(self, build, tmp_path):
        async with build(IsolationOptions()).open(tmp_path, tmp_path) as place:
            ask = "grep -E 'CapBnd|NoNewPrivs' /proc/self/status"
            for _, said in await asyncio.gather(sh(place, ask), sh(place, ask)):
                assert said.split() == ["CapBnd:", "0" * 16, "NoNewPrivs:", "1"]
            assert containers_of(tmp_path) == 1
        assert containers_of(tmp_path) == 0

    async def test_a_lost_container_is_replaced(self, build, tmp_path):
        async with build(IsolationOptions()).open(tmp_path, tmp_path) as place:
            assert (await sh(place, "echo kept | tee mine >/tmp/note; kill -KILL -1; sleep 60"))[0] == -9
            assert await sh(place, "cat mine; test -e /tmp/note") == (1, "kept\n")

    async def test_a_killed_coordinator_leaves_no_container_or_file(self, container_options, tmp_path):
        (temp := tmp_path / "temp").mkdir()
        argv = [sys.executable, "-c", COORDINATOR, container_options["image"]]
        async with asyncio.timeout(60):
            with subprocess.Popen(argv, cwd=tmp_path, env={**os.environ, "TMPDIR": str(temp)}) as coordinator:
                while not (tmp_path / "up").exists() and coordinator.poll() is None:
                    await asyncio.sleep(0.02)
                coordinator.kill()
            assert (tmp_path / "up").exists()
            while list(temp.iterdir()) or containers_of(tmp_path):
                await asyncio.sleep(0.05)

    @pytest.mark.usefixtures("container_options")
    async def test_a_missing_image_is_not_downloaded(self):
        with pytest.raises(UsageError, match="podman pull localhost/absent"):
            await ContainerIsolation(IsolationOptions(image="localhost/absent")).prepare(Needs())


async def test_an_image_and_an_engine_are_required(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match="needs --image"):
        await ContainerIsolation().prepare(Needs())
    with pytest.raises(UsageError, match="apt install podman") as raised:
        await ContainerIsolation(IsolationOptions(image="mine")).prepare(Needs())
    assert raised.value.code == "isolation_missing"


def test_the_command_line_for_docker():
    options = IsolationOptions(image="mine", memory=2**30, cpus=1.5, no_network=True)
    mounts = [
        Mount(Path("/a,b"), Path("/a,b"), "write"),
        Mount(Path("/link"), Path("/real"), "read"),
        Mount(Path("/link/runs"), Path("/real/runs"), "none"),
    ]
    assert " ".join(command_line("docker", "501:20", "box", options, mounts)) == (
        "docker run --rm --interactive --name=box --pull=never --user=501:20 --cap-drop=ALL "
        "--security-opt=no-new-privileges --log-driver=none --no-healthcheck --security-opt=label=disable "
        "--network=none --memory=1073741824 --memory-swap=1073741824 --cpus=1.5 "
        '--mount=type=bind,"source=/a,b","target=/a,b" --mount=type=bind,source=/real,target=/link,readonly '
        "--mount=type=tmpfs,target=/link/runs --entrypoint=/bin/sh mine -c /bin/sh -s; exit"
    )


@pytest.mark.parametrize(
    ("limits", "flags"),
    [
        ("memory 1048576\ncpus 50000 100000\n", []),
        ("memory max\ncpus max 100000\n", ["--memory", "--cpus"]),
        ("memory 9223372036854771712\ncpus -1 100000\n", ["--memory", "--cpus"]),
        ("memory 1048576\ncpus\n", ["--cpus"]),
    ],
)
def test_limits_that_the_cgroup_does_not_show_are_reported(limits, flags):
    assert unenforced(IsolationOptions(memory=2**20, cpus=0.5), limits) == flags
