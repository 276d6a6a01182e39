"""Runs `git` or `grep` for Gemini CLI, and drops the matches in ignored files. It needs only a bare Python.

    python gemini_search.py LIST PROGRAM ARGUMENT...

LIST holds the ignored paths, as JSON.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

# A folder of the project can pose as a bare repository, with a config that starts a program.
_FOR_GIT = ("-c", "safe.bareRepository=explicit", "-c", "core.fsmonitor=false", "-c", "core.quotePath=false")
_MATCH = re.compile(rb"(.+?):\d+:")


def search(ignored: set[Path], program: str, arguments: list[str]) -> None:
    here, options = Path.cwd(), _FOR_GIT if Path(program).name == "git" else ()
    with subprocess.Popen([program, *options, *arguments], stdout=subprocess.PIPE) as searching:
        for line in searching.stdout or ():
            if (found := _MATCH.match(line)) and not line.startswith(b'"'):
                path = here / os.fsdecode(found[1])
                if path.is_file() and ignored.isdisjoint((path, *path.parents)):
                    sys.stdout.buffer.write(line)


if __name__ == "__main__":
    _, listed, program, *arguments = sys.argv
    if Path(program).name == "git" and arguments[:1] != ["grep"]:
        os.execv(program, [program, *arguments])
    # It exits 0 whatever happens, since after an error Gemini would search by itself.
    search(set(map(Path, json.loads(Path(listed).read_bytes()))), program, arguments)
