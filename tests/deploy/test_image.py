"""Builds the Dockerfile with buildah and runs the result as the Compose file would, with bubblewrap as the engine."""

import asyncio
import json
import os
import shlex
import ssl
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from evex.demo.model import ScriptedModel
from evex.demo.script import mcp, script, shell
from tests.rigs import PROJECT, TOOLS, until
from tests.rigs.bridge import eventually
from tests.rigs.openhands import OpenHands
from tests.rigs.repos import git, make_repository
from tests.rigs.shipping import INSTALLING, compose_services, copy_project, offline, run

pytestmark = [
    pytest.mark.online,
    pytest.mark.timeout(900),
    pytest.mark.skipif(os.geteuid() != 0 and not os.getenv("CI"), reason="building and running an image needs root"),
]


def buildah(*arguments):
    """Where overlay mounts do not work, as in a container, set STORAGE_DRIVER=vfs."""
    env = {"STORAGE_DRIVER": "overlay", **INSTALLING, "BUILDAH_ISOLATION": "chroot"}
    return run("buildah", "--root", TOOLS / "images/root", "--runroot", TOOLS / "images/run", *arguments, env=env)


def load_base(scratch):
    base = buildah("from", "scratch")
    buildah("add", base, TOOLS / "base.tar", "/")
    # The build must trust whatever this machine trusts, such as a proxy in front of the package index.
    (scratch / "pip.conf").write_text("[global]\ncert = /etc/trusted.pem\n")
    buildah("copy", base, scratch / "pip.conf", "/etc/pip.conf")
    buildah("copy", base, os.path.realpath(ssl.get_default_verify_paths().cafile), "/etc/trusted.pem")
    buildah("commit", "--rm", base, "base")


@pytest.fixture
def built(tmp_path):
    """The image's root folder and its config. The layers with Debian's packages are kept for the next run."""
    if "localhost/base" not in buildah("images"):
        load_base(tmp_path)
    source = copy_project(tmp_path / "source")
    build = ["bud", "--layers", "--pull-never", "--format=docker", "--build-arg=BASE=localhost/base"]
    buildah(*build, "--target=tools", "--tag=tools", source)
    buildah(*build, "--tag=evex", source)
    container = buildah("from", "--pull-never", "evex")
    yield Path(buildah("mount", container)), json.loads(buildah("inspect", container))["Docker"]["config"]
    buildah("rm", container)
    buildah("rmi", "evex")
    buildah("rmi", "--prune")


def test_the_image_passes_a_round_trip_with_openhands(built):
    root, image = built
    assert (root / "home/openhands/workspace").stat().st_uid == 10001
    assert not [*root.glob("source"), *root.glob("opt/evex/bin/pip*")]
    own_processes = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]  # the server's tmux outlives it
    with tempfile.TemporaryDirectory() as shared:  # unlike tmp_path, another user can reach it
        offline(round_trip, root, json.dumps(image), shared, inside=own_processes)


def round_trip(root, image, shared):
    image, shared = json.loads(image), Path(shared)
    services, workspace = compose_services(shared), shared / "workspace"
    origin = make_repository(workspace / "origin")
    head = git(origin, "rev-parse", "HEAD")
    user, group = image["User"].split(":")
    become = ["setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups"]

    # OpenHands runs as the image's user, as its own image does. It may read its installation wherever that lies.
    reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search", str(TOOLS / "openhands/bin/python")]
    (python := shared / "python").write_text(f'#!/bin/sh\nexec {shlex.join([*become, *reading])} "$@"\n')
    python.chmod(0o755)
    theirs = services["openhands"]["environment"] | {"OH_PERSISTENCE_DIR": str(shared / "openhands/settings")}
    with ScriptedModel() as model:
        openhands = OpenHands(shared / "openhands", model, **theirs)
        openhands._python = python
        openhands.api_key = theirs["OH_SESSION_API_KEYS_0"]
        run("chown", "-R", image["User"], shared)

        ours = dict(line.split("=", 1) for line in image["Env"]) | services["evex"]["environment"]
        ours |= {"OPENHANDS_URL": openhands.url, "EVEX_SERVER__URL": "http://127.0.0.1:3101"}
        ours |= {"EVEX_WORKSPACE__ROOT": str(workspace)}
        mounts = ["--ro-bind", root, "/", "--dev", "/dev", "--proc", "/proc", "--perms", "1777", "--tmpfs", "/tmp"]
        mounts += ["--perms", "755", "--dir", shared, "--bind", workspace, workspace, "--chdir", "/"]
        container = ["/usr/bin/bwrap", *mounts, "--", *become, "--no-new-privs", "--bounding-set=-all"]

        def healthy():
            check = [*container, *image["Healthcheck"]["Test"][1:]]
            return subprocess.run(check, env=ours, capture_output=True).returncode == 0

        assert "Read-only file system" in run(*container, "touch", "/home/openhands/file", env=ours, status=1)
        assert not healthy()
        subprocess.Popen([*container, *image["Entrypoint"], *image["Cmd"]], env=ours)
        eventually(healthy)
        asyncio.run(openhands.start())
        run(*container, "evex", "mirror", "acme/app", origin, env=ours)

        work = shell("echo hello > greeting && git add greeting && git commit -qm Greet")
        mission = {
            "immediate_task": script(work, mcp("send_to_parent", message_key="done", summary="Greeted.")),
            "checkout": {"repository": "acme/app", "branch": "greet", "head_sha": head},
            "allowed_mutations": ["add a greeting"],
        }
        task = script(mcp("create_child", task_key="greet", role="writer", mission=mission))
        llm = {"LLM_MODEL": "openai/scripted", "LLM_API_KEY": "dummy", "LLM_BASE_URL": f"{model.url}/v1"}
        places = ["--openhands", openhands.url, "--workspace", workspace]
        main_id = run(sys.executable, PROJECT / "deploy/start_main.py", *places, task, env=ours | llm)
        [result] = asyncio.run(until(lambda: openhands.messages(main_id)))
        assert (result["kind"], result["evidence"]["changed_files"]) == ("RESULT", ["greeting"]), result
        assert [commit["subject"] for commit in result["evidence"]["commits"]] == ["Greet"]
        findings = json.loads(run(*container, "evex", "doctor", "--json", env=ours))["findings"]
        assert {found["status"] for found in findings} == {"ok"}, findings
