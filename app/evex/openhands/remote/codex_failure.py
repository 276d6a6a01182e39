"""Prints why a Codex session's last turn failed, if it did. Takes the session's id and its own home, if it has one."""

import json
import os
import sys
from pathlib import Path


def failure(session_id: str, own_home: str) -> str:
    homes = (own_home, os.environ.get("CODEX_HOME") or os.path.expanduser("~/.codex"))
    records = [path for home in homes for path in Path(home).glob(f"sessions/*/*/*/rollout-*-{session_id}.jsonl")]
    cause = ""
    for record in records[:1]:
        with record.open("rb") as lines:
            for line in lines:
                if b'"payload":{"type":"task_complete"' in line:
                    cause = (json.loads(line)["payload"].get("error") or {}).get("message", "")
    return cause


if __name__ == "__main__":
    print(json.dumps(failure(*sys.argv[1:])[:2000]))
