"""The parts of a home folder that tools need: programs, caches and settings. It all blocks."""

import os
import re
import site
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path


def _names(text: str, *folders: str) -> list[str]:
    return [f"{folder}{name}" for folder in folders or ("",) for name in text.split()]


_CACHE_HOMES = (".cache/", "Library/Caches/")
_DATA_HOMES = (".local/share/", "Library/Application Support/")
_CONFIG_HOMES = (".config/", "Library/Application Support/", "Library/Preferences/")

TOOLCHAINS = [
    *_names("""
        .pyenv .rye .conda/envs .pixi .virtualenvs .poetry .local/bin .local/lib .local/include .local/pipx
        anaconda3 miniconda3 miniforge3 mambaforge micromamba .nvm .fnm .volta .nodenv .npm-global .bun/bin
        .deno/bin .yarn/bin .yarn/releases .rustup .cargo/bin .goenv .gvm go/bin .sdkman .jenv .jdks .konan
        .gradle/jdks .gradle/wrapper .m2/wrapper .rbenv .rvm .rubies .gem/ruby .asdf .proto .dotnet .ghcup
        .stack .opam .juliaup .swiftly .nix-profile .linuxbrew .platformio .vcpkg Android/Sdk
        Library/Python Library/Java Library/Android Library/Developer/Toolchains
    """),
    *_names("uv/python uv/tools pipx pypoetry/venv virtualenvs hatch mise fnm gem pdm/python", *_DATA_HOMES),
    *_names("mise", ".local/state/"),
    *_names(
        """
        pypoetry/virtualenvs node/corepack ms-playwright Cypress puppeteer selenium electron bazelisk
        huggingface/hub torch
        """,
        *_CACHE_HOMES,
    ),
]
"""Programs and large downloads, which tools only read."""

STORES = _names(".cargo/registry .cargo/git go/pkg .m2/repository .nuget/packages .gradle/caches/modules-2")
"""Dependencies that builds use where they lie, and to which they add."""

CACHES = [
    *STORES,
    *_names("""
        .npm/_cacache .npm/_npx .bun/install/cache .yarn/berry .gradle/caches .ivy2/cache .sbt/boot .ccache
        .conda/pkgs .pub-cache .hex/packages .mix .cabal/packages .julia .conan2/p
        .local/share/pnpm Library/pnpm
    """),
    *_names(
        """
        pip pipenv uv pypoetry pdm hatch pre-commit node-gyp yarn Yarn pnpm deno go-build golangci-lint ccache
        sccache zig composer coursier Coursier bazel mise rattler
        """,
        *_CACHE_HOMES,
    ),
]

SETTINGS = [
    *_names("""
        .gitconfig .gitignore .gitignore_global .gitattributes .editorconfig .tool-versions .python-version
        .nvmrc .node-version .ruby-version .asdfrc .mise.toml .npmrc .yarnrc .yarnrc.yml .bunfig.toml .condarc
        .pip/pip.conf .cargo/config .cargo/config.toml .cargo/env .m2/settings.xml .m2/toolchains.xml
        .gradle/gradle.properties .gradle/init.gradle .bundle/config .gemrc .nuget/NuGet/NuGet.Config .bazelrc
    """),
    *_names(
        """
        git/config git/ignore git/attributes pip/pip.conf uv/uv.toml pypoetry/config.toml pdm/config.toml
        hatch/config.toml ruff/ruff.toml pnpm/rc go/env mise/config.toml ccache/ccache.conf NuGet/NuGet.Config
        """,
        *_CONFIG_HOMES,
    ),
]
"""Copied, without their credentials."""

LOCATIONS = {
    "GOMODCACHE": "go/pkg/mod",
    "GOPATH": "go",
    "GOCACHE": ".cache/go-build",
    "CARGO_HOME": ".cargo",
    "GRADLE_USER_HOME": ".gradle",
    "PIP_CACHE_DIR": ".cache/pip",
    "UV_CACHE_DIR": ".cache/uv",
    "CCACHE_DIR": ".cache/ccache",
    "npm_config_cache": ".npm",
    "NPM_CONFIG_CACHE": ".npm",
    "GIT_CONFIG_GLOBAL": ".gitconfig",
    "NPM_CONFIG_USERCONFIG": ".npmrc",
    "npm_config_userconfig": ".npmrc",
    "PIP_CONFIG_FILE": ".config/pip/pip.conf",
    "XDG_CACHE_HOME": ".cache",
    "XDG_CONFIG_HOME": ".config",
    "XDG_DATA_HOME": ".local/share",
    "XDG_STATE_HOME": ".local/state",
}
"""The variables with which a user may have moved some of those, the most specific first."""

_INSTALLED = _names(
    "sbin lib lib64 libexec share include etc conf boot plugins ssl node_modules package.json"
)
_NAMES_TOOLS = re.compile(
    r"""
      (?:LD_LIBRARY|DYLD_LIBRARY|LIBRARY|PKG_CONFIG|CMAKE_PREFIX|C_INCLUDE|CPLUS_INCLUDE|NODE|GEM)_PATH
    | (?:PYTHON|CLASS|C)PATH | PERL5LIB | GOROOT | CC | CXX | VIRTUAL_ENV | CONDA_(?:PREFIX|EXE)
    | (?:JAVA|JDK|GRAALVM|MAVEN|GRADLE|ANDROID|ANDROID_NDK|RUSTUP)_HOME
    | (?:VOLTA|PNPM|GEM|CUDA|COREPACK|PIPX|WORKON)_HOME
    | (?:PYENV|RBENV|NODENV|GOENV|DOTNET|VCPKG|ANDROID_SDK|FLUTTER)_ROOT | MAMBA_ROOT_PREFIX
    | (?:NVM|SDKMAN|ASDF|ASDF_DATA|MISE_DATA|FNM|UV_PYTHON_INSTALL|UV_TOOL)_DIR | PLAYWRIGHT_BROWSERS_PATH
    | SSL_CERT_(?:FILE|DIR) | \w+_CA_BUNDLE | NODE_EXTRA_CA_CERTS | PIP_(?:CERT|FIND_LINKS) | UV_FIND_LINKS
    | GIT_SSL_CAINFO
    """,
    re.VERBOSE,
)


def programs(env: Mapping[str, str], private: Iterable[Path]) -> Iterator[Path]:
    """The tools that PATH and other variables name. It follows only links in or into `private` folders."""
    for name, value in env.items():
        if _NAMES_TOOLS.fullmatch(name):
            yield from _absolute(value)
    starts = tuple(f"{folder}/" for folder in private)
    for folder in _absolute(env.get("PATH", "")):
        yield from with_installation(folder)
        is_private = os.path.realpath(folder).startswith(starts)
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_symlink() and (is_private or str(Path(entry).readlink()).startswith(starts)):
                    yield from program(Path(entry))
                elif is_private and entry.is_file():
                    yield from _interpreter(Path(entry))


def program(path: Path) -> Iterator[Path]:
    """The program at `path`, with what was installed along with it."""
    yield path
    real = Path(os.path.realpath(path))
    if "node_modules" in real.parts:
        yield Path(*real.parts[: real.parts.index("node_modules") + 1])
    elif real.parent.name == "bin":
        yield from with_installation(real.parent)
    yield from _interpreter(real)


def with_installation(folder: Path) -> Iterator[Path]:
    """A folder of programs, and the one above it if that is their installation."""
    yield folder
    prefix = folder.parent
    if folder.name == ".bin":
        yield prefix
    elif folder.name in ("bin", "shims") and prefix not in (Path.home(), Path.home() / ".local"):
        if _has(prefix, "pyvenv.cfg conda-meta release VERSION versions installs"):
            yield from python_environment(prefix)
        elif _has(prefix, "lib lib64 libexec"):  # It may be a folder of dotfiles, so not all of it is shown.
            with suppress(OSError):
                yield from (
                    part
                    for part in prefix.iterdir()
                    if part.name in _INSTALLED or _has(part, "bin/ld bin/java")
                )


def _has(folder: Path, marks: str) -> bool:
    return any(os.path.exists(folder / mark) for mark in marks.split())  # noqa: PTH110


def python_environment(prefix: Path) -> Iterator[Path]:
    """`prefix`, and the interpreter that it was made from if it is a virtual environment."""
    yield prefix
    with suppress(OSError):
        if home := re.search(
            r"^home *= *(/.*)", (prefix / "pyvenv.cfg").read_text(errors="replace"), re.MULTILINE
        ):
            yield from (Path(home[1]), Path(home[1]) / (prefix / "bin/python").readlink())
            yield (prefix / "bin/python").resolve().parent.parent


def own_files() -> list[Path]:
    """fanfold's own programs run in the sandbox too."""
    packages = [*site.getsitepackages(), site.getusersitepackages()]
    prefixes = [*python_environment(Path(sys.prefix)), Path(sys.base_prefix), Path(sys.executable)]
    return [*prefixes, *map(Path, packages), Path(__file__).parents[1]]


def _interpreter(script: Path) -> Iterator[Path]:
    with suppress(OSError), script.open("rb") as file:
        if named := re.match(rb"#! ?(/\S+/bin)/", file.readline(500)):
            yield from with_installation(Path(os.fsdecode(named[1])))


def _absolute(paths: str) -> list[Path]:
    return [Path(path) for path in paths.split(os.pathsep) if path.startswith("/")]
