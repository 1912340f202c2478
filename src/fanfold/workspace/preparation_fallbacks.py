"""Other ways to prepare trees, tried in turn while the base fails. It all blocks."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from fanfold.core.errors import UsageError
from fanfold.core.text import listing
from fanfold.trees.included_files import RULES
from fanfold.workspace import setup_command, variables
from fanfold.workspace.project import Choices, Mode, Project

_BUSY = re.compile(r"resource busy|EBUSY|cross-device|EXDEV", re.IGNORECASE)
_MAY_BUILD = re.compile(r"\b(?:make|build\w*|setup\.py|pip|uv|tox|nox|maturin|cargo|cmake|meson|just)\b")


class Fallbacks:
    """One for each baseline check. The constructor raises `UsageError` if no check could be trusted."""

    def __init__(self, project: Project, mode: Mode) -> None:
        self._project, self._mode = project, mode
        self._refuse_untrustworthy_checks()
        earlier = project.choices.setup  # Its output may still be in the pool.
        project.choices = Choices()
        project.choices.setup = earlier if earlier == self._inferred() else None
        self._dropped: list[str] = []

    def next(self, command: str, output: str) -> str | None:
        """Change the project's choices after `command` has failed, and say how."""
        project, mode, choices = self._project, self._mode, self._project.choices
        if mode.overlays and choices.overlays and _BUSY.search(output):
            choices.overlays = False
            return "trying again with copies of installs and build folders, since the check removes one…"
        if (folder := project.optional_build(command)) is not None:
            choices.without.append(folder)
            return f"trying again without the build of {folder or 'the project'}, which fails…"
        if folders := [each.path for each in project.users_builds if each.path not in choices.without]:
            choices.without += folders
            self._dropped += folders
            return f"trying again without your {listing(folders)}…"
        if mode.guest and choices.installs and project.installs:
            choices.installs = False
            return (
                f"trying again without your {listing(list(project.installs))}, which may not suit the image…"
            )
        if not choices.setup and (setup := self._inferred()):
            choices.setup = setup
            return f"trying again with the setup `{setup}`, inferred from the lock file…"
        return None

    def end(self, failed_command: str | None, output: str) -> str:
        """Store the choices. After a failure, returns advice on files that checks lack and may need."""
        project, choices = self._project, self._project.choices
        if failed_command:  # The run may go on, if the base is expected to fail.
            setup = choices.setup if failed_command == project.check else None
            without = [path for path in choices.without if path not in self._dropped]
            project.choices = replace(choices, setup=setup, without=without)
        project.save_choices()
        return "\n".join(self._advice(f"{failed_command}\n{output}")) if failed_command else ""

    def _advice(self, failure: str) -> Iterator[str]:
        project = self._project

        def allow_read_flags(paths: list[str]) -> str:
            return " ".join(f"--allow-read {shlex.quote(str(project.root / path))}" for path in paths[:5])

        private = project.inventory.private(project.generated)
        named = [path for path in private if _mentions(failure, Path(path).name)]
        folders = [path for path in named if (project.root / path).is_dir()]
        if files := [path for path in named if path not in folders]:
            yield f"It lacks {listing(files)}, which git ignores. To pass it, name it in {RULES}."
        if unbuilt := project.unbuildable:
            yield f"It lacks {listing(unbuilt)}, whose build fanfold does not know. To name it: --setup CMD"
        if others := [*folders, *project.inventory.programs]:
            yield (
                f"It lacks {listing(others)}, which git does not track. If it is built from this project: "
                f"--setup CMD. If not: {allow_read_flags(others)}"
            )

    def _inferred(self) -> str | None:
        project = self._project
        if project.setup or not project.check:
            return None
        names = [path.name for path in (project.root / project.repo.prefix).glob("*")]
        return setup_command.infer(names, project.installs.values() if project.choices.installs else ())

    def _refuse_untrustworthy_checks(self) -> None:
        project, mode = self._project, self._mode
        if (
            project.setup
            and not self._installs_are_private()
            and (why := setup_command.repoints(project.setup))
        ):
            raise UsageError("setup_refused", why)
        if elsewhere := [str(path) for path in project.linked_elsewhere]:
            raise UsageError(
                "imports_checkout",
                f"What is installed here leads to {listing(elsewhere)}, in another checkout, so a check "
                "would test that code and not an agent's. Install the project here, or with --setup CMD.",
            )
        if not mode.confined:
            variables.refuse_imports_of_checkout(project)
        extensions = [path for path in project.unbuildable if _is_extension(project.root / path)]
        if extensions and project.check and not project.setup and not _MAY_BUILD.search(project.check):
            raise UsageError(
                "unknown_build",
                f"fanfold cannot tell how to build {listing(extensions)}, so a check would not test a change "
                "to its sources. Name the command that builds it: --setup CMD",
            )

    def _installs_are_private(self) -> bool:
        project, mode = self._project, self._mode
        return mode.guest or any(
            mode.confined
            and (each.prefix.is_relative_to(project.root) or (mode.overlays and each.is_separate))
            for each in project.environments[:1]
        )


def _mentions(text: str, name: str) -> bool:
    return name in text and bool(re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w-]|\.\w)", text))


def _is_extension(file: Path) -> bool:
    return file.suffix in (".so", ".dylib") and file.with_name("__init__.py").exists()
