"""The build backend of the tests' Python project, which is copied into it so that no registry is needed.

Like setuptools with setuptools-scm, it writes `_version.py` and compiled code beside the sources, and makes
an editable install as either a path or a finder.
"""

import subprocess
import tomllib
import zipfile
from pathlib import Path

FINDER = """\
import sys
from importlib.util import spec_from_file_location

MAPPING: dict[str, str] = {mapping!r}

class _EditableFinder:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name in MAPPING:
            return spec_from_file_location(name, MAPPING[name] + "/__init__.py")

def install():
    sys.meta_path.append(_EditableFinder)
"""


def write_wheel(folder, name, files, requires=(), script=None):
    info, wheel = f"{name}-1.0.dist-info", f"{name}-1.0-py3-none-any.whl"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n"
    files = files | {
        f"{info}/METADATA": metadata + "".join(f"Requires-Dist: {other}\n" for other in requires),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    if script:
        files[f"{info}/entry_points.txt"] = f"[console_scripts]\n{script}\n"
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(Path(folder, wheel), "w") as archive:
        for path, content in files.items():
            archive.writestr(path, content)
    return wheel


def _generate():
    settings = tomllib.loads(Path("pyproject.toml").read_text())
    Path("src/shop/_version.py").write_text(f"version = {settings['project']['version']!r}\n")
    for source in Path("src/shop").glob("*.c"):
        subprocess.run(["cc", "-shared", "-fPIC", "-o", source.with_suffix(".so"), source], check=True)
    return settings


def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    requires = _generate()["project"]["dependencies"]
    files = {f"shop/{path.name}": path.read_bytes() for path in Path("src/shop").iterdir() if path.is_file()}
    return write_wheel(wheel_directory, "shop", files, requires)


def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    settings, source = _generate(), Path("src").resolve()
    files = {"__editable__.shop-1.0.pth": f"{source}\n"}
    if settings["tool"]["build_backend"]["editable"] == "finder":
        finder = "__editable___shop_1_0_finder"
        files = {
            "__editable__.shop-1.0.pth": f"import {finder}; {finder}.install()",
            f"{finder}.py": FINDER.format(mapping={"shop": str(source / "shop")}),
        }
    return write_wheel(wheel_directory, "shop", files, settings["project"]["dependencies"])
