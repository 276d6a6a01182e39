import asyncio
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from evex.cli.options import AsJson, ConfigOption
from evex.cli.output import print_json, print_untrusted
from evex.cli.setup.edits import Edit, Journal
from evex.cli.setup.manus import store_manus_key
from evex.cli.setup.plan import make_plan
from mcp_bridge import Json
from mcp_bridge.config import DEFAULT_FILE, ConfigSource


def command(
    root: Annotated[list[Path] | None, typer.Option(help="A folder that agents may work in. Repeatable.")] = None,
    host: Annotated[
        list[str] | None, typer.Option(help="Register only with claude, codex, gemini or desktop. Repeatable.")
    ] = None,
    enable: Annotated[list[str] | None, typer.Option(help="Turn an agent on, such as gemini. Repeatable.")] = None,
    apply: Annotated[bool, typer.Option("--apply", help="Do it without asking.")] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Take back everything that setup has changed.")] = False,
    manus_key: Annotated[bool, typer.Option("--manus-key", help="Only store the Manus key, typed or piped.")] = False,
    config: ConfigOption = None,
    as_json: AsJson = False,
) -> None:
    """Find the agent CLIs, write the config and register EVEX with your MCP hosts."""
    if manus_key:
        file = store_manus_key(config)
        if as_json:
            print_json({"key_file": str(file)})
        else:
            print(
                f"Stored in {file}. Manus also needs agents.manus and policy.remoteEgress; `evex doctor` checks them."
            )
        return
    # It holds copies of the hosts' files, so it never lies beside a config elsewhere, as in a repository.
    journal = Journal(Path(DEFAULT_FILE).expanduser().with_name("setup-journal.json"))
    if undo:
        files = list(map(str, journal.files))
        journal.undo()
        if as_json:
            print_json({"restored": files})
        else:
            print("\n".join(f"Restored {file}" for file in files) or "Setup has changed nothing.")
        return

    config = Path(ConfigSource(config).file or DEFAULT_FILE).expanduser()
    plan = make_plan(config, root or [], host or [], enable or [])
    if not as_json:
        for change in plan.changes:
            print(f"{'Change' if change.file.exists() else 'Create'} {change.file}")
            print("\n".join(f"  {key} = {json.dumps(new, ensure_ascii=False)}" for key, new in _shown(change.edits)))
        print(*plan.notes, sep="\n")
        apply = apply or bool(plan.changes and sys.stdin.isatty() and typer.confirm("Apply?"))
    if apply:
        journal.apply(plan.changes)
    trials = _try_sandboxes(config) if apply else []
    for found in () if as_json else trials:
        print_untrusted(f"{found['status']:8}{found['check']:16}{found['detail']}")
    if as_json:
        changes = [{"file": str(change.file), "set": dict(_shown(change.edits))} for change in plan.changes]
        print_json({"applied": apply, "changes": changes, "notes": plan.notes, "sandboxes": trials})
    elif not plan.changes:
        print("Everything is set up already.")
    elif apply:
        print("Done. Restart your hosts, then run `evex doctor`. To take it back, run `evex setup --undo`.")
    else:
        print("Nothing was changed. To go ahead, add --apply.")


def _try_sandboxes(config: Path) -> list[Json]:
    # These are slow to import, and `evex --help` loads every command.
    from evex.cli.doctor.trials import trial_findings
    from evex.settings.load import load_settings

    return list(map(asdict, asyncio.run(trial_findings(load_settings(config)))))


def _shown(edits: list[Edit]) -> list[tuple[str, object]]:
    """Only the values that change. What the user had there before may hold a secret."""
    shown: list[tuple[str, object]] = []
    for edit in edits:
        if isinstance(edit.new, dict):
            old = edit.old if isinstance(edit.old, dict) else {}
            shown += _shown([Edit((*edit.keys, key), old.get(key), new) for key, new in edit.new.items()])
        elif edit.new != edit.old:
            shown.append((".".join(edit.keys), edit.new))
    return shown
