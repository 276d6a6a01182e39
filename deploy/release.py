#!/usr/bin/env python3
"""Package, install, try and switch releases of EVEX. Needs Python 3.11 and uv; see docs/releases.md."""

import argparse
import hashlib
import json
import os
import platform
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
import tomllib
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

Json = dict[str, Any]

PINS = "pins.json"
SCRIPTS = "venv/Scripts" if os.name == "nt" else "venv/bin"
CANARY_SEC = 180
# It reads the record at every start, so replacing that one file switches both commands at once.
LAUNCHER = """#!{python} -IS
import json, os, sys
with open({record!r}, "rb") as record:
    argv = [os.path.join(json.load(record)["scripts"], {command!r}), *sys.argv[1:]]
if os.name == "nt":
    import subprocess
    sys.exit(subprocess.call(argv))
os.execv(argv[0], argv)
"""
# Unlike `evex status`, this starts no daemon, which would migrate a backup that was put back for a rollback.
BUSY = """import sys, evex.cli.client
with evex.cli.client.Client(sys.argv[1], start=False) as client:
    print(client.operate("describe")["busy"])
"""


class Refusal(Exception):
    """Says what was refused, why, and what to do next."""


def run(*argv: str | Path, cwd: Path | None = None) -> str:
    if not shutil.which(argv[0]):
        raise Refusal(f"{argv[0]} was not found. Install it, or put it on PATH.")
    done = subprocess.run(argv, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise Refusal(f"{Path(argv[0]).name} {argv[1]} failed: {done.stderr.strip()}")
    return done.stdout


def read(file: Path) -> Any:
    return json.loads(file.read_bytes())


def write(file: Path, content: str | Json, mode: int = 0o644) -> None:
    """A reader sees the old file or the new one, even after a crash."""
    draft = file.with_name(f"{file.name}.new")
    with draft.open("w", encoding="utf-8") as stream:
        stream.write(content if isinstance(content, str) else json.dumps(content, indent=2) + "\n")
        stream.flush()
        os.fsync(stream.fileno())
    draft.chmod(mode)
    draft.replace(file)


def sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def pins(folder: Path) -> Json:
    """A link is pinned by its target's name: the system's Python may be updated. So may Python's own caches."""
    return {
        file.relative_to(folder).as_posix(): (
            {"link": os.readlink(file)} if file.is_symlink() else {"sha256": sha256(file), "size": file.stat().st_size}
        )
        for file in sorted(folder.rglob("*"))
        if (file.is_symlink() or file.is_file()) and file != folder / PINS and not file.match("__pycache__/*.pyc")
    }


def verify(folder: Path) -> str:
    """Find missing, added and altered files in a report or an installed release."""
    pinned, found = dict(read(folder / PINS)), pins(folder)
    faults = [
        f"{'missing' if name not in found else 'added' if name not in pinned else 'altered'}: {name}"
        for name in sorted(pinned | found)
        if pinned.get(name) != found.get(name)
    ]
    if faults:
        raise Refusal("\n".join([f"{folder} does not match its {PINS}. Get a fresh copy.", *faults[:50]]))
    return f"{len(found)} files match. {PINS} has the SHA-256 {sha256(folder / PINS)}"


def package(commit: str, out: Path) -> str:
    """Build the bundle of a commit in this repository. Uncommitted changes stay out."""
    project = Path(__file__).resolve().parents[1]
    commit = run("git", "rev-parse", "--verify", "--end-of-options", f"{commit}^{{commit}}", cwd=project).strip()
    with tempfile.TemporaryDirectory() as scratch:
        source, archive = Path(scratch, "source"), Path(scratch, "source.zip")
        run("git", "archive", "--output", archive, commit, cwd=project)
        shutil.unpack_archive(archive, source)
        about = tomllib.loads((source / "pyproject.toml").read_text("utf-8"))["project"]
        name, stage = f"{about['version']}+{commit[:7]}", source / "deploy/bundle"
        if (bundle := out / f"evex-{name}.mcpb").exists():
            raise Refusal(f"{bundle} exists, and a bundle is never overwritten. Use it, or choose another --out.")

        run("uv", "build", "--wheel", cwd=source)
        wheel = Path(shutil.move(next(source.glob("dist/*.whl")), stage))
        options = ["--universal", "--python-version=3.11", "--generate-hashes", "--no-header", "--no-annotate"]
        locked = run("uv", "pip", "compile", "pyproject.toml", "--constraint=constraints.txt", *options, cwd=source)
        write(stage / "requirements.txt", f"{locked}./{wheel.name} --hash=sha256:{sha256(wheel)}\n")
        needs = [about["name"], *(line.rstrip(" \\") for line in locked.splitlines() if line[:1].isalnum())]
        write(
            stage / "pyproject.toml",  # from which Claude Desktop installs
            f'[project]\nname = "evex-bundle"\nversion = "{name}"\nrequires-python = "{about["requires-python"]}"\n'
            f"dependencies = {json.dumps(needs, indent=4)}\n"
            f'[tool.uv.sources]\n{about["name"]}.path = "{wheel.name}"\n',
        )
        write(stage / "manifest.json", read(stage / "manifest.json") | {"version": name})
        write(stage / "release.json", {"name": name, "version": about["version"], "commit": commit})
        write(stage / PINS, pins(stage))
        with zipfile.ZipFile(archive, "w") as packed:
            for file in sorted(stage.iterdir()):  # with no dates, so that one commit gives the same bytes
                entry = zipfile.ZipInfo(file.name)
                entry.external_attr = 0o100644 << 16
                packed.writestr(entry, file.read_bytes(), zipfile.ZIP_DEFLATED)
        out.mkdir(parents=True, exist_ok=True)
        shutil.move(archive, bundle)
    return f"{sha256(bundle)}  {bundle}"


class Installation:
    def __init__(self, prefix: Path, config: Path | None) -> None:
        self._prefix = prefix
        self._record = prefix / "current-release.json"
        self._config = config

    def install(self, bundle: Path, digest: str) -> str:
        """Unpack a bundle into a read-only folder of its own, without activating it."""
        if sha256(bundle) != digest.strip().lower():
            raise Refusal(f"{bundle} does not have that SHA-256. Nothing was installed. Fetch it again.")
        with self._locked(), tempfile.TemporaryDirectory() as scratch:
            shutil.unpack_archive(bundle, scratch, "zip")
            verify(Path(scratch))
            if not re.fullmatch(r"\w[\w.+!-]*", name := str(read(Path(scratch, "release.json"))["name"])):
                raise Refusal(f"{bundle} has no usable release name. Package it again.")
            if ((folder := self._prefix / "releases" / name) / PINS).exists():
                raise Refusal(f"{name} is installed, and a release is never overwritten. Switch to it.")
            shutil.rmtree(folder, ignore_errors=True)  # the pins come last, so this is what a failed install left
            shutil.copytree(scratch, folder, ignore=shutil.ignore_patterns(PINS))
            run("uv", "venv", "--no-project", "--python", base_python(), "venv", cwd=folder)
            options = ["--require-hashes", "--compile-bytecode", "--link-mode=copy"]  # a link would share uv's cache
            run("uv", "pip", "install", "--python=venv", *options, "--requirement=requirements.txt", cwd=folder)
            folder.chmod(0o755)
            write(folder / PINS, pins(folder))
            for entry in (*folder.rglob("*"), folder):
                if not entry.is_symlink():
                    entry.chmod(entry.stat().st_mode & ~0o222)
        return name

    def canary(self, name: str, agent: str | None = None) -> str:
        """Start a release on throw-away state, and check its identity and tools. --agent also runs one real turn."""
        folder = self._folder(name)
        verify(folder)
        with tempfile.TemporaryDirectory() as scratch:
            (root := Path(scratch, "project")).mkdir()
            agents: Json = {"codex": {"enabled": False}, "claude": {"enabled": False}}
            if agent:
                own = self._config or path(os.getenv("AGENT_BRIDGE_CONFIG") or "~/.agent-bridge/config.json")
                configured = read(own) if self._config or own.exists() else {}
                agents[agent] = configured.get("agents", {}).get(agent, {}) | {"enabled": True}
            paths = {"allowedRoots": [str(root)], "stateDir": f"{scratch}/state"}
            config = Path(scratch, "config.json")
            write(config, {**paths, "workspace": {"root": f"{scratch}/workspace"}, "agents": agents})
            with serving(folder / SCRIPTS / "evex", config, root) as ask:
                tools = {tool["name"] for tool in ask("tools/list")["tools"]}
                if missing := {"delegate_task", "wait", "create_child", "get_creator_status"} - tools:
                    raise Refusal(f"{name} lacks the tools {sorted(missing)}. Do not switch to it.")
                about = ask("tools/call", name="get_creator_status", arguments={})["structuredContent"]["diagnostics"]
                if about["version"] != read(folder / "release.json")["version"] or not runs_from(about, folder):
                    raise Refusal(f"{name} answers as {about['version']}, from {about['python']}. Install it again.")
                if agent:
                    task = {"agent": agent, "prompt": "Answer with the one word OK.", "wait_sec": 120}
                    turn = ask("tools/call", name="delegate_task", arguments=task)["structuredContent"]
                    if turn.get("status") != "completed":
                        raise Refusal(f"The turn on {agent} did not complete: {turn}")
        return f"{name} starts and offers {len(tools)} tools" + (f"; {agent} completed a turn" if agent else "")

    def switch(self, name: str, wait: float) -> str:
        """Make a release the active one, once its canary has passed and running work has ended."""
        with self._locked():
            self.canary(name)
            folder, before, deadline = self._folder(name), self._active(), time.monotonic() + wait
            while before and self._busy(before):
                if time.monotonic() > deadline:
                    raise Refusal("Work is still running, so nothing was changed. Try later, or raise --wait.")
                time.sleep(1)
            previous = before and (before["previous"] if before["name"] == name else before["name"])
            record = {"scripts": str(folder / SCRIPTS), "previous": previous, "since": now()}
            self._write_launchers()
            write(self._record, read(folder / "release.json") | record)
            try:
                status = self._status()  # the daemon makes way for the release that asks
            except Refusal as refusal:
                if before:
                    write(self._record, before)
                else:
                    self._record.unlink()
                raise Refusal(
                    f"{name} cannot serve your config and state, so the switch was undone. {refusal}"
                ) from None
        if not status or runs_from(status["diagnostics"], folder):
            return f"{name} is active. Its commands are in {self._prefix / 'bin'}"
        if status["daemon"]["restart_pending"]:
            return f"{name} is active. New work has begun, and the daemon follows when that has ended."
        return f"{name} is active. Restart the `evex serve` that you run, which is still of another release."

    def rollback(self, wait: float) -> str:
        """Switch to the release that was active before."""
        if not (previous := (self._active() or {}).get("previous")):
            raise Refusal("No release was active before this one. Name one with `switch`.")
        return self.switch(previous, wait)

    def list(self) -> str:
        """Show the installed releases. A star marks the active one."""
        active = (self._active() or {}).get("name")
        return "\n".join(f"{'*' if name == active else ' '} {name}" for name in self._names()) or "None is installed."

    def report(self, folder: Path) -> str:
        """Write redacted evidence about the active release into a new folder."""
        if not (active := self._active()):
            raise Refusal("No release is active, so there is nothing to report. Run `switch` first.")
        if folder.exists():
            raise Refusal(f"{folder} exists, and a report is never overwritten. Name a new folder.")
        try:
            canary = {"status": "ok", "detail": self.canary(active["name"])}
        except Refusal as refusal:
            canary = {"status": "fault", "detail": str(refusal)}
        doctor = subprocess.run(self._evex("doctor"), capture_output=True, encoding="utf-8")
        crashed = {"check": "doctor", "status": "fault", "detail": doctor.stderr[-2000:]}
        findings = [{"check": "canary", **canary}]
        findings += json.loads(doctor.stdout)["findings"] if doctor.stdout else [crashed]
        findings = [found | {"detail": redact(found["detail"])} for found in findings]
        facts = {
            "ok": all(found["status"] != "fault" for found in findings),
            **{key: active[key] for key in ("name", "commit", "since", "previous")},
            "pins_sha256": sha256(self._folder(active["name"]) / PINS),
            "installed": ", ".join(self._names()),
            "platform": platform.platform(),
            "written": now(),
        }
        lines = [f"- {key}: {value}" for key, value in facts.items()]
        lines += [
            "",
            "## Findings",
            "",
            *(f"- {each['check']}, {each['status']}: {each['detail']}" for each in findings),
        ]
        folder.mkdir(parents=True)
        write(folder / "report.json", facts | {"findings": findings})
        write(folder / "report.md", "\n".join(["# EVEX release report", "", *lines, ""]))
        write(folder / PINS, pins(folder))
        return f"Wrote {folder}, with {'no faults' if facts['ok'] else 'faults'}. {verify(folder)}"

    def _names(self) -> tuple[str, ...]:
        return tuple(sorted(file.parent.name for file in self._prefix.glob(f"releases/*/{PINS}")))

    def _folder(self, name: str) -> Path:
        if name not in self._names():
            raise Refusal(
                f"{name} is not installed in {self._prefix}. Installed: {', '.join(self._names()) or 'none'}."
            )
        return self._prefix / "releases" / name

    def _active(self) -> Json | None:
        return read(self._record) if self._record.exists() else None

    def _evex(self, command: str) -> tuple[str, ...]:
        config = ("--config", str(self._config)) if self._config else ()
        return os.path.join(read(self._record)["scripts"], "evex"), command, "--json", *config

    def _status(self) -> Json | None:
        """None where the local path is off, and no daemon holds any work."""
        try:
            return dict(json.loads(run(*self._evex("status"))))
        except Refusal as refusal:
            if "NOT_CONFIGURED" in str(refusal):
                return None
            raise

    def _busy(self, active: Json) -> bool:
        # A broken release must not block its own rollback. No turn is at risk: a daemon makes way only when idle.
        with suppress(Refusal):
            return run(Path(active["scripts"], "python"), "-I", "-c", BUSY, self._config or "").strip() == "True"
        return False

    def _write_launchers(self) -> None:
        (folder := self._prefix / "bin").mkdir(exist_ok=True)
        for command in ("evex", "agent-bridge"):
            write(
                folder / command,
                LAUNCHER.format(python=base_python(), record=str(self._record), command=command),
                0o755,
            )
            if os.name == "nt":
                write(folder / f"{command}.cmd", f'@"{base_python()}" -IS "%~dp0{command}" %*\n')

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """SQLite has the standard library's one lock that works everywhere and ends with its process."""
        self._prefix.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(self._prefix / "lock", timeout=0)) as lock:
            try:
                lock.execute("BEGIN EXCLUSIVE")
            except sqlite3.OperationalError:
                raise Refusal(f"Another install or switch is at work in {self._prefix}. Wait for it.") from None
            yield


@contextmanager
def serving(evex: Path, config: Path, cwd: Path) -> Iterator[Callable[..., Json]]:
    """A bare MCP host. No variable may point the server at real state."""
    ours = ("EVEX_", "AGENT_BRIDGE_", "OPENHANDS_", "PYTHON")
    env = {name: text for name, text in os.environ.items() if not name.startswith(ours)}
    argv, log, pipe = [str(evex), "serve", "--stdio", "--config", str(config)], config.with_name("log"), subprocess.PIPE
    with (
        log.open("wb") as errors,
        subprocess.Popen(argv, env=env, cwd=cwd, stdin=pipe, stdout=pipe, stderr=errors) as server,
    ):

        def send(**message: object) -> None:
            assert server.stdin
            with suppress(BrokenPipeError):
                os.write(server.stdin.fileno(), json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

        def ask(method: str, /, **params: object) -> Json:
            send(id=(request := os.urandom(4).hex()), method=method, params=params)
            reply: Json = next((each for each in map(json.loads, server.stdout or ()) if each.get("id") == request), {})
            if "result" not in reply:
                raise Refusal(f"The canary failed at {method}: {reply or log.read_text('utf-8', 'replace')[-2000:]}")
            return dict(reply["result"])

        watchdog = threading.Timer(CANARY_SEC, server.kill)
        watchdog.daemon = True
        watchdog.start()
        ask("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo={"name": "canary", "version": "1"})
        send(method="notifications/initialized")
        yield ask


def base_python() -> str:
    """Releases must outlive the virtual environment that this script may run in."""
    return str(getattr(sys, "_base_executable", sys.executable))


def runs_from(diagnostics: Json, folder: Path) -> bool:
    return Path(diagnostics["python"]).is_relative_to(folder)


def redact(text: str) -> str:
    for name, value in os.environ.items():
        if re.search("KEY|TOKEN|SECRET|PASSWORD", name) and len(value) >= 8:
            text = text.replace(value, "[secret]")
    text = re.sub(r"evx1_[\w.-]+|(?<=://)[^/\s]+(?=@)", "[secret]", text)
    return text.replace(str(Path.home().resolve()), "~").replace(str(Path.home()), "~")


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def path(text: str) -> Path:
    return Path(text).expanduser().resolve()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefix", type=path, default="~/.evex", help="holds the releases (default: %(default)s)")
    parser.add_argument("--config", type=path, help="the config of the daemon, if it is not the usual one")
    commands = parser.add_subparsers(required=True)

    def command(action: Callable[..., str]) -> Callable[..., object]:
        sub = commands.add_parser(action.__name__, help=action.__doc__, description=action.__doc__)
        sub.set_defaults(action=action)
        return sub.add_argument

    argument = command(package)
    argument("commit", nargs="?", default="HEAD")
    argument("--out", type=path, default="dist")
    argument = command(Installation.install)
    argument("bundle", type=path)
    argument("digest", metavar="sha256")
    argument = command(Installation.canary)
    argument("name")
    argument("--agent", choices=("codex", "claude", "gemini"))
    switch, rollback = command(Installation.switch), command(Installation.rollback)
    switch("name")
    for argument in (switch, rollback):
        argument("--wait", type=float, default=600, help="seconds to wait for running work (default: %(default)s)")
    command(Installation.list)
    command(Installation.report)("folder", type=path)
    command(verify)("folder", type=path)

    given = vars(parser.parse_args())
    action, installation = given.pop("action"), Installation(given.pop("prefix"), given.pop("config"))
    try:
        print(action(**given) if action in (package, verify) else action(installation, **given))
    except Refusal as refusal:
        sys.exit(f"release: {refusal}")
    except (OSError, ValueError) as error:
        sys.exit(f"release: A file is missing, damaged or out of reach: {error}")


if __name__ == "__main__":
    main()
