import asyncio
from dataclasses import replace
from pathlib import Path

import pytest

from fanfold.core.errors import UsageError
from fanfold.core.protocols import IsolationOptions, Needs
from fanfold.isolation.guest.mounts import Mount
from fanfold.isolation.vm import VmIsolation, command_line
from fanfold.testing.isolation_conformance import IsolationConformance
from tests.images import vm_options as vm_options
from tests.isolation.guest.shared_tests import SharedGuestTests, sh


@pytest.fixture
def build(vm_options, monkeypatch):
    async def emulation(self, hardware):
        return "tcg"

    # Spares each test a trial boot. The killed coordinator and the tests without `build` make a real one.
    monkeypatch.setattr(VmIsolation, "_first_to_boot", emulation)
    return lambda options: VmIsolation(replace(options, **vm_options))


@pytest.mark.thorough
class TestVm(IsolationConformance, SharedGuestTests):
    memory, too_much, cpu_time = 160 * 2**20, "90M", 2

    async def test_no_network_is_enforced_or_refused(self, build, tmp_path):
        """The suite's own test aims at 127.0.0.1, which a virtual machine never reaches."""

        async def answer(reader, writer):
            writer.write(b"reached")
            writer.close()

        async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
            port = server.sockets[0].getsockname()[1]
            async with build(IsolationOptions()).open(tmp_path, tmp_path) as place:
                # QEMU's name for this machine's loopback.
                assert await sh(place, f"sleep 1 | nc 10.0.2.2 {port}") == (0, "reached")
        async with build(IsolationOptions(no_network=True)).open(tmp_path, tmp_path) as place:
            assert await sh(place, "ls /sys/class/net") == (0, "lo\n")

    async def test_a_failed_boot_shows_the_end_of_the_console(self, vm_options, tmp_path):
        (tmp_path / "empty").touch()
        isolation = VmIsolation(IsolationOptions(kernel=vm_options["kernel"], image=str(tmp_path / "empty")))
        with pytest.raises(UsageError, match=r"(?s)did not boot.*Kernel panic.*--image"):
            await isolation.prepare(Needs())


async def test_a_kernel_an_image_and_qemu_are_required(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    for options, message in [
        (IsolationOptions(), "needs --kernel FILE"),
        (IsolationOptions(kernel=__file__, image="absent"), "needs --image FILE.*absent is not a file"),
        (IsolationOptions(kernel=__file__, image=__file__, allow_write=(Path(__file__),)), "only folders"),
        (IsolationOptions(kernel=__file__, image=__file__), "Install QEMU"),
    ]:
        with pytest.raises(UsageError, match=message):
            await VmIsolation(options).prepare(Needs())


def test_qemu_itself_enforces_limits_and_read_only_shares():
    options = IsolationOptions(kernel="k", memory=2**29, cpus=1.5)
    line = " ".join(
        command_line("aarch64", "hvf", options, Path("i"), [Mount(Path("/a"), Path("/a,b"), "read")])
    )
    assert "-machine virt -accel hvf -cpu max -m 512M -smp 2" in line
    assert "readonly=on,path=/a,,b " in line
