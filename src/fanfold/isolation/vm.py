"""The `vm` isolation: one QEMU virtual machine for a place, with its folders shared in over 9p."""

import asyncio
import math
import os
import platform
import shlex
import shutil
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from fanfold.core.cancellation import finish, in_thread
from fanfold.core.errors import UsageError
from fanfold.core.protocols import Guarantee, IsolationOptions
from fanfold.isolation.guest.mounts import Mount
from fanfold.isolation.guest.place import GuestIsolation
from fanfold.isolation.guest.shell import Wiring
from fanfold.isolation.process import ProcessIsolation

DEFAULT_MEMORY = 2**30
_SECONDS_FOR_HARDWARE = 2
_KERNEL_OPTIONS = "rdinit=/.fanfold/init quiet panic=-1 cryptomgr.notests no_timer_check"
# The shell stays to remove the scratch folder, in case the coordinator is no longer there to do it.
_WRAPPER = 'trap : TERM; "$@" <"$0/stdin"; rm -rf "$0"'


class VmIsolation(GuestIsolation):
    level = "vm"

    def __init__(self, options: IsolationOptions = IsolationOptions()) -> None:
        super().__init__(options)
        self._arch = "aarch64" if platform.machine() in ("arm64", "aarch64") else "x86_64"
        self._accelerator = "tcg"

    async def verify(self) -> Guarantee:
        await in_thread(self._check_files)
        notices = []
        if (cpus := self.options.cpus) and cpus % 1:
            notices.append(f"A virtual machine has whole cores, so --cpus {cpus:g} gives {math.ceil(cpus)}.")
        hardware = "hvf" if sys.platform == "darwin" else "kvm"
        self._accelerator = await self._first_to_boot(hardware)
        if self._accelerator == "tcg":
            notices.append(f"{hardware.upper()} does not work here, so QEMU emulates the CPU, which is slow.")
        how = "emulated" if self._accelerator == "tcg" else hardware.upper()
        return Guarantee(
            description=f"QEMU virtual machines, {how}",
            confines_writes=True,
            converses=False,
            mounts=True,
            guest=True,
            notices=tuple(notices),
        )

    async def _first_to_boot(self, hardware: str) -> str:
        """Boot with and without acceleration at once, since in some nested machines KVM hangs."""
        boots = {
            name: asyncio.create_task(self.probe(partial(self._boot, name), ":"))
            for name in (hardware, "tcg")
        }
        try:
            pending = set(boots.values())
            while pending:
                _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                for name, boot in boots.items():
                    if boot.done() and not boot.exception():
                        return name
                if boots["tcg"].done() and pending:  # The image is at fault, most likely.
                    pending = (await asyncio.wait(pending, timeout=_SECONDS_FOR_HARDWARE))[0]
            raise UsageError(
                "isolation_missing",
                f"The virtual machine did not boot. {boots['tcg'].exception()}\n"
                "Check --kernel, --image and --memory against docs/concepts/security.md.",
            )
        finally:
            for boot in boots.values():
                boot.cancel()
            await finish(asyncio.gather(*boots.values(), return_exceptions=True))

    def _check_files(self) -> None:
        for flag, name, what in (
            ("--kernel", self.options.kernel, "a Linux kernel"),
            ("--image", self.options.image, "an initramfs that has your project's tools"),
        ):
            if not name or not Path(name).is_file():
                wrong = f" {name} is not a file." if name else ""
                raise UsageError("isolation_option", f"--isolation vm needs {flag} FILE: {what}.{wrong}")
        for path in (*self.options.allow_write, *self.options.allow_read):
            if not path.is_dir():
                raise UsageError(
                    "isolation_option", f"--isolation vm shares only folders, and {path} is a file."
                )
        if not shutil.which(f"qemu-system-{self._arch}"):
            raise UsageError(
                "isolation_missing",
                f"--isolation vm needs qemu-system-{self._arch} on PATH. "
                "Install QEMU, such as with `apt install qemu-system` or `brew install qemu`.",
            )

    async def launch(self, mounts: list[Mount], wiring: Wiring) -> None:
        await self._boot(self._accelerator, mounts, wiring)

    async def _boot(self, accelerator: str, mounts: list[Mount], wiring: Wiring) -> None:
        mounts = [*mounts, Mount(wiring.exchange, wiring.exchange, "write")]
        initramfs = wiring.scratch / "initramfs"
        await in_thread(_write_initramfs, initramfs, Path(str(self.options.image)), mounts)
        argv = command_line(self._arch, accelerator, self.options, initramfs, mounts)
        here = await in_thread(Path.cwd)
        async with ProcessIsolation().open(here, here) as host:
            await host.run(["/bin/sh", "-c", _WRAPPER, str(wiring.scratch), *argv], stdout=wiring.console)


def command_line(
    arch: str, accelerator: str, options: IsolationOptions, initramfs: Path, mounts: Sequence[Mount]
) -> list[str]:
    machine, console = ("virt", "ttyAMA0") if arch == "aarch64" else ("q35,sata=off,smbus=off", "ttyS0")
    argv = [f"qemu-system-{arch}", "-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"]
    argv += ["-machine", machine, "-accel", accelerator, "-cpu", "max"]
    argv += ["-m", f"{math.ceil((options.memory or DEFAULT_MEMORY) / 2**20)}M"]
    argv += ["-smp", str(math.ceil(options.cpus or 1))]
    argv += ["-kernel", str(options.kernel), "-initrd", str(initramfs)]
    argv += ["-append", f"console={console} {_KERNEL_OPTIONS}", "-serial", "file:/dev/stdout"]
    argv += ["-chardev", "stdio,id=shell,signal=off", "-device", "virtio-serial-pci,max_ports=2"]
    argv += ["-device", "virtserialport,chardev=shell,nr=1"]
    if not options.no_network:
        argv += ["-netdev", "user,id=net", "-device", "virtio-net-pci,netdev=net,romfile="]
    for number, mount in enumerate(mounts):
        if mount.access != "none":
            # QEMU enforces `readonly`, so that root in the guest gains nothing by mounting it again.
            share = f"local,id=s{number},security_model=none,multidevs=remap"
            share += ",readonly=on" if mount.access == "read" else ""
            argv += ["-fsdev", f"{share},path={str(mount.source).replace(',', ',,')}"]
            argv += ["-device", f"virtio-9p-pci,fsdev=s{number},mount_tag=s{number}"]
    return argv


def _mount_line(number: int, mount: Mount) -> str:
    path = shlex.quote(str(mount.path))
    if mount.access != "none":
        return f"share s{number} {path} {'rw' if mount.access == 'write' else 'ro'}\n"
    return f"mount -t tmpfs none {path}\n" if mount.is_folder else f"mount -o bind /dev/null {path}\n"


def _write_initramfs(target: Path, image: Path, mounts: Sequence[Mount]) -> None:
    """The user's image and then our own files: the kernel unpacks one archive after another."""
    entries = [
        (".fanfold", 0o40755, b""),
        (".fanfold/init", 0o100755, (Path(__file__).parent / "guest/init.sh").read_bytes()),
        (".fanfold/mounts", 0o100644, os.fsencode("".join(_mount_line(*each) for each in enumerate(mounts)))),
        ("TRAILER!!!", 0, b""),
    ]
    shutil.copyfile(image, target)
    with target.open("ab") as file:
        for inode, (name, mode, data) in enumerate(entries, 1):
            # cpio's "newc" format, in which every part starts at a multiple of four bytes.
            fields = (inode, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0)
            header = "070701" + "".join(f"{field:08X}" for field in fields) + name + "\0"
            for part in (header.encode(), data):
                file.write(bytes(-file.tell() % 4) + part)
