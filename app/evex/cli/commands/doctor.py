from dataclasses import asdict

import typer

from evex.cli.options import AsJson, ConfigOption
from evex.cli.output import print_json, print_untrusted


def command(config: ConfigOption = None, as_json: AsJson = False) -> None:
    """Check the installation and name the fix for each fault. Exits 1 if there is one."""
    from evex.cli.doctor.examine import examine  # slow to import, and `evex --help` loads every command

    findings = []
    for found in examine(config):
        findings.append(found)
        if not as_json:
            print_untrusted(f"{found.status:8}{found.check:16}{found.detail}")
    healthy = all(found.status != "fault" for found in findings)
    if as_json:
        print_json({"ok": healthy, "findings": list(map(asdict, findings))})
    raise typer.Exit(0 if healthy else 1)
