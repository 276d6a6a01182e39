"""Gives a daemon the user's variables, whichever host started it.

Codex passes a server next to none, a desktop app has next to none, and Claude Code adds those of a repository's
settings. So they come from the user's login shell, and those that it lacks from what each host was itself started with.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress

import psutil

Variables = dict[str, str]

_SHELL_SEC = 5
_SHELLS = ("sh", "bash", "zsh", "fish", "dash", "ksh", "tcsh", "nu")
_START = "start-of-the-variables"
# EVEX's own, and those that describe one process. XDG_DATA_HOME says where the workspace is, which must not move.
_NEVER = re.compile(
    r"(EVEX_|AGENT_BRIDGE_|OPENHANDS_|PYTHON|LD_|DYLD_|CLAUDE_CODE_MESSAGING_|GIT_(?!SSL|SSH|CONFIG_GLOBAL))\w*"
    r"|HOME|PATH|PWD|OLDPWD|SHLVL|_|TERM|TMPDIR|CI|NO_COLOR|XDG_DATA_HOME"
)
_ENDPOINT = re.compile(
    r"ANTHROPIC_\w*BASE_URL|CLAUDE_CODE_USE_(BEDROCK|VERTEX|FOUNDRY|MANTLE)"
    r"|GOOGLE_\w+_BASE_URL|GOOGLE_GENAI_USE_VERTEXAI|CODE_ASSIST_ENDPOINT"
)
_OF_A_PROVIDER = re.compile(
    r"(ANTHROPIC|AWS|AZURE|GOOGLE|GCLOUD|VERTEX|CLOUD_ML|CODE_ASSIST|GEMINI(?!_CLI_HOME))_\w+"
    r"|CLAUDE_CODE_(USE|SKIP|CLIENT|OAUTH)_\w+"
)
_OF_THE_WAY_THERE = re.compile(r"(?i:\w+_proxy)|\w*(CERT|CA_BUNDLE)\w*")


def of_login_shell() -> Variables:
    """Nothing, if it does not answer in time. Blocks."""
    if sys.platform == "win32":
        return {}
    import pwd

    with suppress(KeyError, OSError, subprocess.TimeoutExpired), tempfile.TemporaryFile() as output:
        user = pwd.getpwuid(os.getuid())
        base = {"HOME": os.path.expanduser("~"), "USER": user.pw_name, "SHELL": user.pw_shell, "PATH": os.defpath}
        # Into a file, since what a profile starts may hold a pipe open.
        subprocess.run(
            [user.pw_shell, "-i", "-l", "-c", f"echo {_START}; /usr/bin/env -0"],
            env=base | {"TERM": "dumb"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.DEVNULL,
            timeout=_SHELL_SEC,
            start_new_session=True,
        )
        output.seek(0)
        entries = os.fsdecode(output.read()).partition(f"{_START}\n")[2].split("\0")[:-1]
        return {
            name: value for name, _, value in (entry.partition("=") for entry in entries) if base.get(name) != value
        }
    return {}


def of_host(shim_pid: int) -> Variables:
    """A process's variables as it was started: the shim's, and for the rest its host's. Blocks."""
    own: Variables = {}
    with suppress(psutil.Error, OSError):
        shim = psutil.Process(shim_pid)
        own, host = shim.environ(), psutil.Process(shim.ppid())
        hosts = host.environ()
        # A shell passes on all that it has, so what is missing was unset. Another HOME sets it apart on purpose too.
        if host.name() in _SHELLS or hosts.get("HOME") != own.get("HOME"):
            return own
        return hosts | {name: value for name, value in own.items() if not ("CLAUDECODE" in own and _steers(name))}
    return own


def settle(starter: Variables, shell: Variables) -> Variables:
    """At a daemon's start. Returns the starter's own provider, which must serve no other host."""
    if starter:
        for name in list(filter(_steers, os.environ)):
            del os.environ[name]
    kept = {
        name: value for name, value in os.environ.items() if name.startswith("SSH_")
    }  # a profile may start an agent
    os.environ.update({name: value for name, value in shell.items() if name and not _NEVER.fullmatch(name)} | kept)
    folders = [*os.get_exec_path(), *filter(os.path.isabs, shell.get("PATH", "").split(os.pathsep))]
    os.environ["PATH"] = os.pathsep.join(dict.fromkeys(folders))
    return learn(starter)


def learn(hosts: Mapping[str, str]) -> Variables:
    """Take the variables that this process lacks. Returns those of a provider that only this host has."""
    is_apart = any(os.environ.get(name, "") != value for name, value in hosts.items() if _ENDPOINT.fullmatch(name))
    provider = {name: value for name, value in hosts.items() if is_apart and _OF_A_PROVIDER.fullmatch(name)}
    for name, value in hosts.items():
        if re.fullmatch(r"\w+", name) and not (name in provider or _NEVER.fullmatch(name)):
            os.environ.setdefault(name, value)
    return provider


def _steers(name: str) -> bool:
    """Whether it decides where code and keys go."""
    return bool(_OF_A_PROVIDER.fullmatch(name) or _OF_THE_WAY_THERE.fullmatch(name))
