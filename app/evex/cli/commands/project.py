import shlex
import sys
from pathlib import Path
from typing import Annotated
from uuid import uuid4

import typer
import uvloop

from evex.cli.options import AsJson, ConfigOption
from evex.cli.output import print_json, print_progress, print_untrusted
from evex.cli.setup.edits import change_of, read_values, write_change
from evex.core.errors import EvexError
from evex.core.model import Json
from evex.settings import Settings
from evex.settings.load import load_settings
from evex.settings.workspace import project_name
from evex.worktrees.checks import Checked
from evex.worktrees.projects import Project
from evex.worktrees.service import Worktrees


def command(
    directory: Annotated[Path, typer.Argument(metavar="[DIR]", help="A checkout, or a folder in one.")] = Path(),
    try_it: Annotated[bool, typer.Option("--try", help="Run the set-up and the checks on HEAD.")] = False,
    save: Annotated[bool, typer.Option("--save", help="Write the commands into the config, to edit there.")] = False,
    config: ConfigOption = None,
    as_json: AsJson = False,
) -> None:
    """Show what EVEX installs and checks in a project's worktrees."""
    settings, folder = load_settings(config), directory.expanduser().resolve()
    worktrees = Worktrees(lambda: settings)
    project = uvloop.run(worktrees.project_in(folder))
    shown = _shown(project)
    if not as_json:
        print_untrusted(_as_text(shown))
    if try_it:
        print_progress("Trying them on HEAD...")
        checked = uvloop.run(worktrees.try_out(f"try-{uuid4().hex[:12]}", folder))
        shown["tried"] = {
            "passed": not checked.failed_setup and all(result.passed for result in checked.results),
            "failed_setup": checked.failed_setup and checked.failed_setup.model_dump(),
            "checks": [result.model_dump() for result in checked.results],
            "warnings": list(checked.warnings),
        }
        if not as_json:
            print_untrusted(_trial_as_text(checked))
    failed = try_it and not shown["tried"]["passed"]
    if save and not failed:
        shown["saved_in"] = str(_save(settings, project, folder))
    if as_json:
        print_json(shown)
    elif save:
        print("Nothing was saved, since the trial failed." if failed else f"Saved in {shown['saved_in']}.")
    sys.exit(int(failed))


def _shown(project: Project) -> Json:
    return {
        "project": project.name,
        "managers": [recipe.name for recipe in project.traits.derived.recipes],
        "setup": [list(step.argv) for step in project.setup],
        "checks": {name: list(check.command) for name, check in project.checks.items()},
        "copy_files": list(project.copy_files),
        "network": project.entry.network,
        "warnings": project.warnings,
    }


def _as_text(shown: Json) -> str:
    network = shown["network"]
    rows = [
        ("Project", [shown["project"]]),
        ("Set-up", list(map(shlex.join, shown["setup"]))),
        ("Checks", [f"{name}: {shlex.join(argv)}" for name, argv in shown["checks"].items()]),
        ("Copied", shown["copy_files"]),
        ("Network", ["any host"] if network is True else list(network or ())),
    ]
    lines = [f"{'' if n else label:9}{value}" for label, values in rows for n, value in enumerate(values or ["none"])]
    return "\n".join([*lines, *shown["warnings"]])


def _trial_as_text(checked: Checked) -> str:
    lines = ["The set-up worked."]
    if failure := checked.failed_setup:
        lines = [f"The set-up failed: {failure.command}", failure.output, failure.advice]
    for check in checked.results:
        lines += [f"{check.name} {check.verdict}.", "" if check.passed else check.output[-4000:]]
    return "\n".join(line.rstrip() for line in (*lines, *checked.warnings) if line)


def _save(settings: Settings, project: Project, folder: Path) -> Path:
    """Only what was derived. What the user has written stays as it is."""
    if not settings.file:
        raise EvexError("CONFIG_MISSING", "There is no config file to save in. Make one with `evex setup --root DIR`.")
    if project.name != str(folder):
        raise EvexError("INVALID_ARGUMENTS", f"This folder has the entry of {project.name}. Save that, or edit it.")
    written = read_values(settings.file).get("projects", {})
    key = next((key for key in written if project_name(key) == project.name), project.name)
    wanted: dict[tuple[str, ...], object] = {}
    if project.entry.setup is None:
        wanted["projects", key, "setup"] = [list(step.argv) for step in project.setup]
    if (
        project.entry.checks is None
        and (test := project.traits.derived.test)
        and project.checks["test"].command == test
    ):
        wanted["projects", key, "checks"] = {"test": list(test)}
    write_change(change_of(settings.file, wanted))
    return settings.file
