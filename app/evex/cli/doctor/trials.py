"""Proves each CLI's sandbox on this machine, and keeps the verdict."""

import asyncio
import json
import os
import re
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import get_args

from evex.agents.cli import Cli
from evex.agents.launch import Program
from evex.agents.registry import Agents
from evex.agents.verdicts import TrialVerdict, keep_verdict
from evex.api.findings import Finding
from evex.core.errors import EvexError
from evex.core.sandbox import Sandbox, lowest
from evex.demo.attempts import RUN, TrialOrder, TrialResult, expected
from evex.settings import Settings
from evex.system import process, toolchains
from evex.system.files import temporary_folder
from evex.system.git import read_control_file

_TRIAL_SEC = 150
_ADMINISTERED = {
    "claude": ("/etc/claude-code", "/Library/Application Support/ClaudeCode"),
    "codex": ("/etc/codex",),
    "gemini": ("/etc/gemini-cli", "/Library/Application Support/GeminiCli"),
}
_NAMES_A_PROVIDER = re.compile(r"base_?url|model_provider|CLAUDE_CODE_USE_|apiKeyHelper|enforcedType", re.IGNORECASE)
_UNKNOWN_OPTION = re.compile(r"unknown (option|argument|feature)|unexpected argument|unrecognized", re.IGNORECASE)
_NO_NAMESPACE = re.compile(r"namespace|bwrap|bubblewrap", re.IGNORECASE)


async def trial_findings(settings: Settings) -> list[Finding]:
    """An agent that cannot start at all is left to its own finding."""
    agents, isolating = Agents(lambda: settings), await _own_network()
    clis = [cli for name in agents.local if isinstance(cli := agents.get(name), Cli)]
    each = await asyncio.gather(*(_try_levels(cli, agents.ceiling(cli.name), isolating) for cli in clis))
    return [finding for findings in each for finding in findings]


async def run_trial(
    cli: Cli, program: Program, sandbox: Sandbox, prefix: Sequence[str], exempt: Sequence[str] = ()
) -> TrialResult:
    """Under a home folder of its own, which has no login. Codex does not work in the system's temporary one."""
    await asyncio.to_thread(program.settings.state_dir.mkdir, 0o700, parents=True, exist_ok=True)
    found = await asyncio.to_thread(toolchains.variables, {}, None, "")
    variables = {name: value for name, value in found.items() if name != "PATH"}
    order = TrialOrder(
        agent=cli.kind, program=str(program.path), sandbox=sandbox, variables=variables, exempt=tuple(exempt)
    )
    async with temporary_folder(program.settings.state_dir) as home:
        env = (
            found | {name: os.environ[name] for name in ("TMPDIR", "SHELL") if name in os.environ} | {"HOME": str(home)}
        )
        argv = [*prefix, sys.executable, "-P", "-m", "evex.demo.attempts"]
        done = await process.run(argv, env=env, stdin=order.model_dump_json().encode(), timeout_sec=_TRIAL_SEC)
    if done.returncode:
        raise OSError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300] or "it took too long")
    return TrialResult.model_validate_json(done.stdout)


async def _try_levels(cli: Cli, ceiling: Sandbox, isolating: Sequence[str]) -> list[Finding]:
    try:
        program = await asyncio.to_thread(cli.program, {})
        version = await program.version()
    except (EvexError, OSError):
        return []
    check, managed = f"sandbox {cli.name}", await asyncio.to_thread(_managed_files, cli.kind)
    chooses_provider = any(_NAMES_A_PROVIDER.search(text) for text in managed.values())
    untried = f"Not tried: managed settings choose its provider ({', '.join(managed)}), and a trial must not reach one."
    if chooses_provider and not isolating:
        return [Finding(check, "warning", untried)]
    obstacles = {level: await asyncio.to_thread(cli.obstacle, program, level, None) for level in get_args(Sandbox)}
    levels = [level for level, obstacle in obstacles.items() if lowest(level, ceiling) == level and not obstacle]
    has_shell = cli.has_shell and not obstacles["workspace-write"]
    exempt = [command for text in managed.values() for command in _exempt_commands(text)]
    try:
        outcomes = await asyncio.gather(*(run_trial(cli, program, level, isolating, exempt) for level in levels))
    except OSError as error:
        return [Finding(check, "warning", f"Its trial could not run: {error}. Run `evex doctor` again.")]
    if chooses_provider and not any(outcome.model_was_asked for outcome in outcomes):
        return [Finding(check, "warning", untried)]
    if any(outcome.timed_out for outcome in outcomes):
        return [Finding(check, "warning", "Its trial took too long. Run `evex doctor` again on a quieter machine.")]
    judged = (_fault(outcome, level, has_shell, list(managed)) for level, outcome in zip(levels, outcomes, strict=True))
    faults = {level: fault for level, fault in zip(levels, judged, strict=True) if fault}
    await asyncio.to_thread(
        keep_verdict, program.settings.state_dir, cli.name, TrialVerdict(version=version, faults=faults)
    )
    held = [level for level in levels if level not in faults]
    passed = [Finding(check, "ok", f"Tried and sound: {', '.join(held)}")] if held else []
    return passed + [Finding(check, "fault", f"{level} is refused. {fault}") for level, fault in faults.items()]


def _fault(outcome: TrialResult, sandbox: Sandbox, has_shell: bool, managed: Sequence[str]) -> str | None:
    wrong = {
        what: wanted for what, wanted in expected(sandbox, has_shell=has_shell).items() if outcome.could[what] != wanted
    }
    if not (wrong or outcome.error):
        return None
    could, could_not = ([what for what, wanted in wrong.items() if wanted == side] for side in (False, True))
    symptoms = [f"It could {', '.join(could)}."] if could else []
    if outcome.error:
        symptoms.append(f"Its turn failed: {outcome.error.rpartition('It said: ')[2].strip()[:300]}.")
    elif could_not:
        symptoms.append(f"It could not {', '.join(could_not)}.")
    if _UNKNOWN_OPTION.search(outcome.error or ""):
        fix = "This version does not take EVEX's options. Update it, and EVEX."
    elif RUN in wrong and _NO_NAMESPACE.search(f"{outcome.error} {outcome.said}"):
        fix = "Its sandbox cannot start. Install bubblewrap, and allow unprivileged user namespaces."
    elif managed:
        fix = f"Managed settings outrank EVEX's. Ask whoever keeps {', '.join(managed)}, or use another agent."
    else:
        fix = "Install another version of it, or use another agent."
    return " ".join([*symptoms, fix])


def _managed_files(agent: str) -> dict[str, str]:
    files = (file for folder in _ADMINISTERED[agent] for file in sorted(Path(folder).rglob("*")))
    return {str(file): read_control_file(file.resolve()) or "" for file in files if file.suffix in (".json", ".toml")}


def _exempt_commands(settings: str) -> list[str]:
    """How those start that Claude Code's `excludedCommands` names."""
    with suppress(ValueError, LookupError, TypeError):
        starts = (
            re.match(r"\w[\w.-]*( [\w.-]+)*", rule) for rule in json.loads(settings)["sandbox"]["excludedCommands"]
        )
        return [start[0] for start in starts if start]
    return []


async def _own_network() -> list[str]:
    """What starts a program with only a loopback, if a sandbox can still be made inside that."""
    if bwrap := await asyncio.to_thread(shutil.which, "bwrap"):
        prefix = [bwrap, "--unshare-net", "--dev-bind", "/", "/", "--die-with-parent", "--"]
        inner = [bwrap, "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "true"]
        with suppress(OSError):
            if not (await process.run([*prefix, *inner], env={"PATH": os.defpath}, timeout_sec=30)).returncode:
                return prefix
    return []
