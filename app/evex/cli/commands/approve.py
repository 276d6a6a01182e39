import sys
from typing import Annotated

import typer

from evex.cli.client import Client
from evex.cli.options import AsJson, ConfigOption
from evex.cli.output import print_json
from evex.core.errors import EvexError
from mcp_bridge import Json

_SHORT_ID = 8
_NOT_APPROVED = 2


def command(
    approval: Annotated[str | None, typer.Argument(help="Its id, or the start of it. Leave out to list them.")] = None,
    revoke: Annotated[bool, typer.Option("--revoke", help="Withdraw it before it is used.")] = False,
    repair_ledger: Annotated[
        bool, typer.Option("--repair-ledger", help="Allow spending again after the database was lost or restored.")
    ] = False,
    config: ConfigOption = None,
    as_json: AsJson = False,
) -> None:
    """Read and decide a request to send text to Manus. Exits 2 if you do not approve it."""
    if (revoke and not approval) or (repair_ledger and approval):
        raise EvexError("INVALID_ARGUMENTS", "--revoke takes an approval's id, and --repair-ledger takes none.")
    with Client(config) as client:
        if repair_ledger:
            _repair(client)
            return
        entries = client.operate("open_approvals")["approvals"]
        if approval is None:
            _list(entries, as_json)
            return
        found = [entry["id"] for entry in entries if entry["id"].startswith(approval.lower())]
        entry = client.operate("show_approval", id=found[0] if len(found) == 1 else approval)
        if verdict := "revoke" if revoke else _ask(entry):
            entry = client.operate("decide_approval", id=entry["id"], verdict=verdict)
    if as_json:
        print_json(entry)
    else:
        then = " Have the agent make the same call again." if entry["state"] == "approved" else ""
        print(f"It is {entry['state']}.{then}")
    raise typer.Exit(0 if revoke or entry["state"] == "approved" else _NOT_APPROVED)


def _list(entries: list[Json], as_json: bool) -> None:
    if as_json:
        print_json({"approvals": entries})
        return
    for entry in entries:
        start = " ".join(entry["text"].split())[:50]
        print(f"{entry['id']}  {entry['state']:8}  {entry['max_cost'] or 'no cost'}  {start}")
    print("To read and decide one, run `evex approve ID`." if entries else "No approval is open.")


def _ask(entry: Json) -> str | None:
    if entry["state"] != "pending":
        return None
    short = entry["id"][:_SHORT_ID]
    words = _typed(f"{entry['summary']}\n\nType APPROVE {short} or DECLINE {short}: ")
    named = len(words) == 2 and words[1].startswith(short)
    return (
        {"approve": "approve", "decline": "deny"}.get(words[0]) if named and entry["id"].startswith(words[1]) else None
    )


def _repair(client: Client) -> None:
    ledger = client.operate("show_ledger")
    if not ledger["error"]:
        print("The ledger is sound.")
        return
    question = (
        f"{ledger['error']['message']}\nThe highest total on record is {ledger['committed_cents']} cents. Compare it "
        "with your Manus account, and lower the cap if more was spent.\nType REPAIR to go on from that total: "
    )
    if _typed(question) != ["repair"]:
        print("Nothing was changed.")
        raise typer.Exit(_NOT_APPROVED)
    client.operate("repair_ledger")
    print("Repaired. Approvals that were open have been revoked.")


def _typed(question: str) -> list[str]:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise EvexError(
            "APPROVAL_TTY_REQUIRED", "Only a person at a terminal can decide. Ask the user to run this there."
        )
    try:
        return input(question).lower().split()
    except EOFError:
        return []
