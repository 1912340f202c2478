"""The images of scripts/build-test-images, as options for `container` and `vm`."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

IMAGES = Path(__file__).parent.parent / ".tools/images"
STORE = IMAGES.with_name(f"podman-{os.getuid()}")
# For a machine that is itself a container or a small VM: no systemd, no journal, low hard limits.
# The "host" network is the tests' own namespace, so that Podman sets up no bridge and no firewall rule.
CONTAINERS_CONF = """\
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
netns = "host"

[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
tmp_dir = "{store}/tmp"
"""
STORAGE_CONF = """\
[storage]
driver = "vfs"
graphroot = "{store}/graph"
rootless_storage_path = "{store}/graph"
runroot = "{store}/run"
"""


def _require(program):
    if not shutil.which(program):
        obstacle = f"{program} is not installed."
    elif not (IMAGES / "built").exists():
        obstacle = "The test images are not built: run scripts/build-test-images."
    else:
        return
    (pytest.fail if os.environ.get("CI") else pytest.skip)(obstacle)


def _without_docker(path, spare):
    """`path`, with each folder that holds a Docker client replaced by links to its other programs."""
    for number, folder in enumerate(map(Path, path.split(os.pathsep))):
        if os.path.lexists(folder / "docker"):
            (links := spare / str(number)).mkdir()
            for program in folder.iterdir():
                if not program.name.startswith("docker"):
                    (links / program.name).symlink_to(program)
            yield str(links)
        else:
            yield str(folder)


def _imported(name, archive):
    image = f"localhost/{name}:" + (IMAGES / "built").read_text().split()[0]
    if subprocess.run(["podman", "image", "exists", image]).returncode:
        subprocess.run(["podman", "import", "--quiet", IMAGES / archive, image], check=True)
    return image


@pytest.fixture
def container_options(monkeypatch, tmp_path_factory):
    """Also points Podman at storage of the tests' own, and takes Docker off PATH."""
    _require("podman")
    folder = tmp_path_factory.mktemp("podman")
    monkeypatch.setenv("PATH", os.pathsep.join(_without_docker(os.environ["PATH"], folder)))
    for variable, text in {
        "CONTAINERS_CONF": CONTAINERS_CONF,
        "CONTAINERS_STORAGE_CONF": STORAGE_CONF,
    }.items():
        (folder / variable).write_text(text.format(store=STORE))
        monkeypatch.setenv(variable, str(folder / variable))
    return {"image": _imported("fanfold-test", "container.tar")}


@pytest.fixture
def python_container_options(container_options):
    """An image that also has make and this machine's /usr/bin/python3."""
    if not (IMAGES / "python.tar").exists():
        pytest.fail("The test images are out of date: run scripts/build-test-images.")
    return {"image": _imported("fanfold-test-python", "python.tar")}


@pytest.fixture
def vm_options():
    _require("qemu-system-x86_64")
    return {"image": str(IMAGES / "initramfs"), "kernel": str(IMAGES / "kernel")}
