"""Sample repositories, made with plain git as a user or a Main would make them."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

FILES = {"README.md": "# Sample\n", "src/app.py": "print('hello')\n", ".gitignore": ".env\n*.log\n"}


def git(cwd, *args, check=True):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    done = subprocess.run(["git", *identity, *map(str, args)], cwd=cwd, env=env, capture_output=True, text=True)
    assert not (check and done.returncode), done.stderr
    return done.stdout.strip()


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def commit(checkout, files, message="Change files"):
    """Write and commit the files, and return the new head."""
    write(checkout, files)
    git(checkout, "add", "--all")
    git(checkout, "commit", "--quiet", "--allow-empty", "--message", message)
    return git(checkout, "rev-parse", "HEAD")


def make_repository(path, files=FILES):
    """A checkout on `main` with one commit."""
    path.mkdir(parents=True, exist_ok=True)
    git(path, "init", "--quiet", "--template=", "--initial-branch=main")
    commit(path, files, "Start")
    return path


@dataclass(frozen=True)
class Sample:
    repository: str
    origin: Path
    mirror: Path
    head: str

    def checkout(self, branch):
        """The `checkout` of a Mission."""
        return {"repository": self.repository, "branch": branch, "head_sha": self.head}


def make_mirror(workspace, repository="acme/app", files=FILES):
    """An origin under `workspace/origins` and its mirror, in whose worktrees an agent can commit."""
    origin = make_repository(workspace / "origins" / repository, files)
    mirror = workspace / "mirrors" / f"{repository.replace('/', '--')}.git"
    git(workspace, "init", "--quiet", "--bare", "--template=", mirror)
    git(mirror, "remote", "add", "origin", origin)
    git(mirror, "fetch", "--quiet", "origin")
    with (mirror / "config").open("a") as config:
        config.write("[user]\n\tname = Child\n\temail = child@example.com\n")
    return Sample(repository, origin, mirror, git(origin, "rev-parse", "HEAD"))
