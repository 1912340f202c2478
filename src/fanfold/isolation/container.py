"""The `container` isolation: one container for a place, through the CLI of Podman or Docker."""

import asyncio
import csv
import io
import os
import shutil
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fanfold.core.cancellation import finish, in_thread
from fanfold.core.errors import UsageError
from fanfold.core.protocols import Guarantee, IsolationOptions
from fanfold.core.text import Capture
from fanfold.isolation.guest.mounts import Mount
from fanfold.isolation.guest.place import GuestIsolation
from fanfold.isolation.guest.shell import GuestStopped, Wiring
from fanfold.isolation.process import ProcessIsolation

_SECONDS_TO_EXIT = 10
# An engine may accept a limit and not set it, so ask the kernel. The files are cgroup v2's, then v1's.
_LIMITS = """cd /sys/fs/cgroup
echo memory $(cat memory.max memory/memory.limit_in_bytes 2>/dev/null)
echo cpus $(cat cpu.max cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us 2>/dev/null)
"""


class ContainerIsolation(GuestIsolation):
    level = "container"

    def __init__(self, options: IsolationOptions = IsolationOptions()) -> None:
        super().__init__(options)
        self._engine = "podman"
        self._user = "0:0"  # Without root, an engine maps this to the user. With root, it is the user.

    async def verify(self) -> Guarantee:
        image = self.options.image
        if not image or image.startswith("-"):
            raise UsageError(
                "isolation_option",
                "--isolation container needs --image NAME: an image that has your project's tools.",
            )
        if not await in_thread(shutil.which, "podman"):
            if not await in_thread(shutil.which, "docker"):
                raise UsageError(
                    "isolation_missing",
                    "--isolation container needs Podman or Docker, and neither is on PATH. "
                    "Install one, such as with `apt install podman` or `brew install podman`.",
                )
            self._engine = "docker"
            if "rootless" not in (await self._run_engine("info", "--format", "{{.SecurityOptions}}"))[1]:
                self._user = f"{os.getuid()}:{os.getgid()}"
        try:
            limits = await self.probe(self.launch, _LIMITS)
        except GuestStopped as error:
            engine_works = (await self._run_engine("images", "--quiet"))[0] == 0
            if engine_works and (await self._run_engine("image", "inspect", image))[0] != 0:
                raise UsageError(
                    "isolation_option",
                    f"{self._engine} has no image {image}, and fanfold downloads none. "
                    f"Build it, or run `{self._engine} pull {image}`.",
                ) from None
            raise UsageError(
                "isolation_missing",
                f"{self._engine} could not run {image}, which needs /bin/sh, cat and grep. {error}\n"
                f"Try again once `{self._engine} run --rm {image} true` works.",
            ) from None
        notices = tuple(
            f"{self._engine} does not enforce {flag} here. Without root, it needs cgroup v2 with that "
            "controller delegated to you."
            for flag in unenforced(self.options, limits)
        )
        return Guarantee(
            description=f"{self._engine} containers of {image}",
            confines_writes=True,
            converses=False,
            mounts=True,
            guest=True,
            notices=notices,
        )

    async def launch(self, mounts: list[Mount], wiring: Wiring) -> None:
        name = wiring.scratch.name + "-0"  # A name may not end with the underscore that a folder's can.
        mounts = [*mounts, Mount(wiring.exchange, wiring.exchange, "write")]
        argv = command_line(self._engine, self._user, name, self.options, mounts)
        # Not under a guardian, which would kill the engine while it removes the container, and with it the
        # process that holds rootless Podman's namespace for all containers. It ends with its stdin.
        stdin_pipe = os.open(wiring.stdin_pipe, os.O_RDONLY | os.O_NONBLOCK)  # It may have no writer.
        try:
            os.set_blocking(stdin_pipe, True)
            engine = await asyncio.create_subprocess_exec(
                *("/bin/sh", "-c", '"$@"; rm -rf "$0"', str(wiring.scratch), *argv),
                stdin=stdin_pipe,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd="/",
                start_new_session=True,
            )
        finally:
            os.close(stdin_pipe)
        try:
            while engine.stdout and (data := await engine.stdout.read(2**16)):
                wiring.console(data)
        finally:
            await finish(self._remove(engine, name))

    async def _remove(self, engine: asyncio.subprocess.Process, name: str) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(engine.communicate(), _SECONDS_TO_EXIT)
            return
        await self._run_engine("kill", name)
        try:
            await asyncio.wait_for(engine.communicate(), _SECONDS_TO_EXIT)
        except TimeoutError:
            os.killpg(engine.pid, signal.SIGKILL)
            await engine.wait()

    async def _run_engine(self, *words: str) -> tuple[int, str]:
        output = Capture()
        async with ProcessIsolation().open(Path("/"), Path("/")) as host:
            return await host.run([self._engine, *words], stdout=output.write), output.text()


def command_line(
    engine: str, user: str, name: str, options: IsolationOptions, mounts: Sequence[Mount]
) -> list[str]:
    argv = [engine, "run", "--rm", "--interactive", f"--name={name}", "--pull=never", f"--user={user}"]
    argv += ["--cap-drop=ALL", "--security-opt=no-new-privileges", "--log-driver=none", "--no-healthcheck"]
    argv += ["--security-opt=label=disable"]  # SELinux would otherwise need the user's files relabelled.
    if engine == "podman":
        argv += ["--http-proxy=false"]  # It would copy in the proxy variables, with any password in them.
    if options.no_network:
        argv += ["--network=none"]
    if options.memory:
        argv += [f"--memory={options.memory}", f"--memory-swap={options.memory}"]
    if options.cpus:
        argv += [f"--cpus={options.cpus:g}"]
    argv += [f"--mount={_mount(engine, mount)}" for mount in mounts]
    # The outer shell is process 1: while it waits, it collects orphans.
    return [*argv, "--entrypoint=/bin/sh", str(options.image), "-c", "/bin/sh -s; exit"]


def _mount(engine: str, mount: Mount) -> str:
    if mount.access == "none" and mount.is_folder:
        fields = ["type=tmpfs", f"target={mount.path}", *(["notmpcopyup"] if engine == "podman" else [])]
    else:
        source = os.devnull if mount.access == "none" else mount.source
        fields = ["type=bind", f"source={source}", f"target={mount.path}"]
        fields += [] if mount.access == "write" else ["readonly"]
    row = io.StringIO()
    csv.writer(row).writerow(fields)  # Both engines read this option as CSV.
    return row.getvalue().removesuffix("\r\n")


def unenforced(options: IsolationOptions, limits: str) -> list[str]:
    """The limit options that are missing from the container's cgroup, as `_LIMITS` printed it."""
    found = {
        words[0]: [int(word) for word in words[1:] if word.isdigit()]
        for words in map(str.split, limits.splitlines())
        if words
    }
    memory, cpus = found.get("memory", []), found.get("cpus", [])
    flags = []
    if options.memory and not (memory and memory[0] <= options.memory):
        flags.append("--memory")
    if options.cpus and not (len(cpus) == 2 and cpus[0] <= cpus[1] * options.cpus + 1):
        flags.append("--cpus")
    return flags
