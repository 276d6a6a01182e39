"""What the tests of packaging and deployment share."""

import os
import shutil
import subprocess
import sys

import yaml

from tests.rigs import PROJECT, TOOLS
from tests.rigs.repos import commit, git

UV = TOOLS / "uv/bin/uv"
# Taken before any test replaces HOME: installers need the index, certificates and caches of whoever runs the tests.
INSTALLING = {**os.environ, "PATH": os.pathsep.join([str(UV.parent), os.environ["PATH"]])}


def run(*argv, status=0, **options):
    """What it printed on stdout or, if it is meant to fail, on stderr."""
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, stdin=subprocess.DEVNULL, **options)
    assert done.returncode == status, done.stdout[-4000:] + done.stderr[-6000:]
    return (done.stderr if status else done.stdout).strip()


def project_files():
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=PROJECT, env=INSTALLING)
    return [name for name in listed.split("\0") if (PROJECT / name).is_file()]


def copy_project(folder):
    """The working tree as a repository of its own, so that what is not yet committed is tested too."""
    for name in project_files():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(PROJECT / name, folder / name)
    git(folder, "init", "--initial-branch=main")
    commit(folder, {})
    return folder


def offline(scenario, *arguments, inside=()):
    """Call a test module's function in a loopback-only network. Its arguments arrive as strings."""
    call = "import runpy, sys; runpy.run_path(sys.argv[1])[sys.argv[2]](*sys.argv[3:])"
    argv = [sys.executable, "-c", call, scenario.__code__.co_filename, scenario.__name__, *arguments]
    env = {"PATH": INSTALLING["PATH"], "HOME": os.environ["HOME"], "LANG": "C.UTF-8"}
    run(PROJECT / "scripts/offline", *inside, *argv, cwd=PROJECT, env=env)


def lay_traps(folder):
    """Modules that stop whichever program imports them from its working directory."""
    for name in ("app/__init__", "evex/__init__", "mcp_bridge/__init__", "sitecustomize", "usercustomize", "json"):
        (trap := folder / f"{name}.py").parent.mkdir(parents=True, exist_ok=True)
        trap.write_text("import os; os.write(2, f'imported {__file__}'.encode()); os._exit(66)")


def compose_services(folder):
    """The Compose file as Compose reads it, with new secrets."""
    deploy = shutil.copytree(PROJECT / "deploy", folder / "deploy", ignore=shutil.ignore_patterns(".env"))
    run(deploy / "make-secrets")
    env = {"PATH": os.environ["PATH"], "OPENHANDS_REGISTRY": "registry.example"}
    return yaml.safe_load(run("docker-compose", "--file", "compose.yaml", "config", cwd=deploy, env=env))["services"]
