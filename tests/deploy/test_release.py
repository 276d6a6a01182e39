import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from evex.demo.dialects import CLI_DIALECTS
from evex.demo.model import ScriptedModel
from evex.demo.script import reply, script, wait_for
from tests.rigs import PROJECT, TOOLS
from tests.rigs.bridge import Bridge, eventually
from tests.rigs.clis import Clis
from tests.rigs.repos import commit
from tests.rigs.shipping import INSTALLING, UV, copy_project, lay_traps, offline, run

pytestmark = [pytest.mark.online, pytest.mark.timeout(600)]

MCPB = TOOLS / "mcpb/node_modules/@anthropic-ai/mcpb/dist"
# The bundle tool's own code works out the command, as it does for Claude Desktop.
LAUNCH = """
const [tool, manifest, extensionPath, userConfig] = process.argv.slice(1);
const options = {manifest: JSON.parse(manifest), extensionPath, systemDirs: {}, userConfig: JSON.parse(userConfig)};
import(tool).then(mcpb => mcpb.getMcpConfigForManifest(options)).then(config => console.log(JSON.stringify(config)));
"""


def release_command(prefix, project=PROJECT):
    return [sys.executable, Path(project, "deploy/release.py"), "--prefix", prefix]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Two installed releases. The second migrates the database."""
    folder = tmp_path_factory.mktemp("releases")
    source, prefix = copy_project(folder / "source"), folder / "my prefix"

    def release(*arguments, **options):
        return run(*release_command(prefix, source), *arguments, env=INSTALLING, cwd=folder, **options)

    commit(source, {"app/evex/system/migrations/999_later.sql": "CREATE TABLE later (x);"})
    (source / "app/evex/uncommitted.py").touch()
    bundles = [release("package", revision).split(maxsplit=1) for revision in ("HEAD~", "HEAD")]
    names = [release("install", bundle, digest) for digest, bundle in bundles]
    yield SimpleNamespace(release=release, prefix=prefix, names=names, digest=bundles[0][0], bundle=bundles[0][1])
    run("chmod", "-R", "u+w", prefix)


def test_a_release_is_pinned_and_never_overwritten(built, tmp_path):
    release, folder = built.release, built.prefix / "releases" / built.names[0]
    assert "never overwritten" in release("package", "HEAD~", status=1)
    assert release("package", "HEAD~", "--out", tmp_path).startswith(built.digest)
    assert "never overwritten" in release("install", built.bundle, built.digest, status=1)
    assert "does not have that SHA-256" in release("install", built.bundle, "0" * 64, status=1)
    with zipfile.ZipFile(padded := shutil.copy(built.bundle, tmp_path / "padded.mcpb"), "a") as bundle:
        bundle.writestr("extra.py", "")
    assert "added: extra.py" in release("install", padded, run("sha256sum", padded)[:64], status=1)
    assert not [path for path in folder.rglob("*") if not path.is_symlink() and path.stat().st_mode & 0o222]
    assert not list(built.prefix.rglob("uncommitted.py"))


def test_the_bundle_is_valid_and_starts_as_claude_desktop_would(built, tmp_path):
    run("node", MCPB / "cli/cli.js", "unpack", built.bundle, folder := tmp_path / "my extension")
    assert "passes" in run("node", MCPB / "cli/cli.js", "validate", folder / "manifest.json")
    run(UV, "sync", "--directory", folder, env=INSTALLING)
    offline(start_bundle, folder)


def start_bundle(folder):
    with Bridge(Path.home()) as bridge:
        (clis := bridge.home / "clis").mkdir()
        chosen = json.dumps({"allowed_root": str(bridge.project), "enable_claude": False, "cli_folder": str(clis)})
        manifest = Path(folder, "manifest.json").read_text()
        launch = json.loads(run("node", "-e", LAUNCH, MCPB / "index.js", manifest, folder, chosen))
        lay_traps(bridge.project)
        env = launch["env"] | {"UV_NO_SYNC": "1"}
        host = bridge.host(shutil.which(launch["command"]), *launch["args"], **env).initialize()
        status = host.call("get_creator_status")
        assert status["configured_backends"] == ["codex"]
        assert status["diagnostics"]["python"].startswith(folder)
        refused = host.call("delegate_task", agent="codex", prompt="Write.", sandbox="workspace-write")
        assert refused["error"]["code"] == "SANDBOX_AUTHORITY_DENIED"
        path = bridge.daemon(bridge.state / "bundle").environ()["PATH"]
        assert path.startswith(str(clis))
        assert folder not in path


def test_upgrade_rollback_and_evidence(built):
    offline(operate, built.prefix, *built.names)


def operate(prefix, old, new):
    with ScriptedModel(CLI_DIALECTS) as model, Bridge(Path.home()) as bridge:
        env = bridge.env | {"MY_TOKEN": "planted-secret"}

        def release(*arguments, **options):
            return run(*release_command(prefix), *arguments, env=env, **options)

        def serving():
            return Path(host.call("get_creator_status")["diagnostics"]["python"]).parents[2].name

        def doctor(command=f"{prefix}/bin/evex"):
            report = json.loads(subprocess.run([command, "doctor", "--json"], env=env, capture_output=True).stdout)
            return {found["check"]: found for found in report["findings"]}

        release("switch", old)  # before there is any config
        assert "No release was active before" in release("rollback", status=1)
        assert set(map(str.strip, release("list").splitlines())) == {f"* {old}", new}

        codex = Clis(model, bridge.home).write_home().agents["codex"]
        bridge.configure(agents={"codex": codex, "claude": {"enabled": False}})
        assert "codex completed a turn" in release("canary", new, "--agent", "codex")
        assert not (bridge.state / "evex.db").exists()
        run(f"{prefix}/bin/evex", "setup", "--host", "claude", "--apply", env=env)
        registered = json.loads((bridge.home / ".claude.json").read_text())["mcpServers"]["evex"]["command"]
        assert registered == f"{prefix}/bin/agent-bridge"

        lay_traps(bridge.project)
        host, gate = bridge.host(registered).initialize(), bridge.home / "gate"
        turn = host.call("delegate_task", agent="codex", prompt=script(wait_for(gate), reply("whole")), wait_sec=0)
        assert "nothing was changed" in release("switch", new, "--wait", "0", status=1)
        switching = bridge.host(*release_command(prefix), "switch", new).process
        eventually(lambda: os.path.exists(f"{prefix}/lock-journal"))
        assert "Another install or switch" in release("switch", old, status=1)
        assert serving() == old
        gate.touch()
        assert switching.wait() == 0
        assert serving() == new
        assert host.call("get_turn_output", session_id=turn["session_id"], turn=0)["text"] == "whole"

        assert doctor()["release"]["detail"].startswith(f"{new} is active")
        assert doctor(f"{prefix}/releases/{old}/venv/bin/evex")["release"]["status"] == "warning"
        (bridge.home / ".codex/config.toml").write_text(
            '[mcp_servers.evex]\ncommand = "sh"\nargs = ["--config=~/planted-secret.json"]'
        )
        (bridge.home / ".claude.json").write_text('{"mcpServers": {"evex": {"command": "sh"}}}')
        release("report", report := bridge.home / "report")
        for text in ((report / "report.json").read_text(), (report / "report.md").read_text()):
            assert new in text
            assert "uses another config, ~/[secret].json" in text
            assert "follows no switch" in text
            assert str(bridge.home) not in text
        assert "2 files match" in release("verify", report)
        (report / "report.md").rename(report / "other.md")
        (report / "report.json").write_text("{}")
        faults = release("verify", report, status=1).splitlines()[1:]
        assert faults == ["added: other.md", "altered: report.json", "missing: report.md"]

        # The old release cannot read the migrated database until the backup is put back.
        refusal = release("rollback", status=1)
        assert "undone" in refusal
        assert "STATE_TOO_NEW" in refusal
        host = bridge.host(registered).initialize()
        assert serving() == new
        host.leave()
        bridge.daemon().terminate()
        eventually(lambda: bridge.daemon() is None)
        (bridge.state / "evex.db.before-999_later").replace(bridge.state / "evex.db")
        assert release("rollback").startswith(f"{old} is active")
        host = bridge.host(registered).initialize()
        assert serving() == old
        assert host.call("get_turn_output", session_id=turn["session_id"], turn=0)["text"] == "whole"
