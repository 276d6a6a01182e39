import json
import os
import pty
import subprocess
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evex.cli.commands.setup import command as setup
from evex.cli.setup import documents, edits
from evex.core.errors import EvexError
from evex.settings.load import load_settings
from evex.system.files import write_durably
from tests.rigs import BIN

CLAUDE, CODEX, GEMINI = ".claude.json", ".codex/config.toml", ".gemini/settings.json"
DESKTOP = ".config/Claude/claude_desktop_config.json"
FILES = {
    CLAUDE: '{"userID":"é","cost":1.50,"mcpServers":{"other":{"command":"x"}}}',
    CODEX: '# mine\r\nmodel = "m"  # why\r\n\r\n[mcp_servers.other]\r\ncommand = "x"\r\n\r\n[tui]\r\nx = 1\r\n',
    GEMINI: '\ufeff{\r\n\t// mine\r\n\t"theme": "a // b" /* why */\r\n}\r\n',
    DESKTOP: "",
}


@pytest.fixture
def home(monkeypatch):
    """Setup only looks for the programs, so empty ones will do."""
    home = Path.home()
    for name, text in {**FILES, "bin/codex": "", "bin/claude": "", "bin/gemini": "", "my códe/README": ""}.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_bytes(text.encode())
        (home / name).chmod(0o755 if name.startswith("bin") else 0o640)
    monkeypatch.setenv("PATH", f"{home}/bin:.")
    for name in ("CODEX_HOME", "CLAUDE_CONFIG_DIR", "GEMINI_CLI_HOME"):
        monkeypatch.delenv(name, raising=False)
    return home


def snapshot(home):
    return {file: (file.read_bytes(), file.lstat().st_mode) for file in home.rglob("*") if file.is_file()}


def values(file):
    return documents.load(file.read_text("utf-8-sig"), toml=file.suffix == ".toml")


def is_subsequence(old, new):
    rest = iter(new)
    return all(character in rest for character in old)


def test_the_plan_changes_nothing_and_undo_restores_every_byte(home, capsys):
    (home / CODEX).rename(home / "dotfile.toml")
    (home / CODEX).symlink_to(home / "dotfile.toml")
    before = snapshot(home)
    setup(root=[Path("~/my códe")])
    assert snapshot(home) == before
    assert f"Change {home / GEMINI}" in capsys.readouterr().out

    setup(root=[Path("~/my códe")], apply=True)
    settings = load_settings()
    assert settings.allowed_roots == (home / "my códe",)
    assert (settings.agents.codex.bin, settings.agents.gemini.enabled) == (f"{home}/bin/codex", False)
    entry = {
        "command": str(BIN / "agent-bridge"),
        "args": ["--config", str(settings.file)],
        "env": {"PATH": f"{home}/bin"},
    }
    for name, text in FILES.items():
        assert values(home / name)["mcp_servers" if name == CODEX else "mcpServers"]["evex"] == entry
        assert is_subsequence(text.encode(), (home / name).read_bytes())
        assert (home / name).lstat().st_mode == before[home / name][1]

    applied = snapshot(home)
    setup(root=[home / "my códe"], apply=True)
    assert snapshot(home) == applied
    setup(root=[home / "bin"], enable=["gemini"], apply=True)
    assert (len(load_settings().allowed_roots), load_settings().agents.gemini.enabled) == (2, True)
    setup(undo=True)
    assert snapshot(home) == before


def test_undo_keeps_what_was_changed_since(home):
    setup(root=[home / "my códe"], apply=True)
    (home / CLAUDE).write_text(json.dumps(values(home / CLAUDE) | {"later": 1}))
    for name, addition in [(CODEX, b"later = 1\r\n"), (GEMINI, b"// later\r\n")]:
        (home / name).write_bytes((home / name).read_bytes() + addition)
    setup(undo=True)
    assert values(home / CLAUDE) == json.loads(FILES[CLAUDE]) | {"later": 1}
    assert values(home / CODEX) == tomllib.loads(FILES[CODEX] + "later = 1")
    assert values(home / GEMINI) == {"theme": "a // b", "mcpServers": {}}
    assert all(comment in (home / GEMINI).read_text() for comment in ("// mine", "/* why */", "// later"))


def test_the_users_own_keys_in_the_registration_stay_and_are_not_printed(home, capsys):
    (home / CLAUDE).write_text('{"mcpServers": {"evex": {"command": "old", "timeout": 5, "env": {"KEY": "hush"}}}}')
    (home / "bin/codex").unlink()
    setup(root=[home / "my códe"], host=["claude"], apply=True, as_json=True)
    entry = values(home / CLAUDE)["mcpServers"]["evex"]
    assert (entry["timeout"], entry["env"]["KEY"]) == (5, "hush")
    assert "hush" not in capsys.readouterr().out
    assert not load_settings().agents.codex.enabled
    assert (home / GEMINI).read_bytes() == FILES[GEMINI].encode()


@pytest.mark.parametrize(
    ("options", "named"),
    [({}, "--root"), ({"root": [Path("/nowhere")]}, "/nowhere"), ({"root": [Path("/")], "host": ["x"]}, "desktop")],
)
def test_bad_options_are_named(home, options, named):
    with pytest.raises(EvexError, match=named):
        setup(apply=True, **options)


def test_a_broken_host_file_stops_everything(home):
    (home / GEMINI).write_text('{\n"a": }')
    before = snapshot(home)
    with pytest.raises(EvexError, match=r"settings\.json .* line 2"):
        setup(root=[home], apply=True)
    assert snapshot(home) == before


@pytest.mark.parametrize("broken", [CLAUDE, DESKTOP])
def test_a_file_that_cannot_be_written_leaves_all_as_they_were(home, monkeypatch, broken):
    def write(file, content):
        if file == home / broken:
            raise PermissionError("Read-only file system")
        write_durably(file, content)

    setup(root=[home], host=["gemini"], apply=True)
    before = snapshot(home)
    monkeypatch.setattr(edits, "write_durably", write)
    with pytest.raises(EvexError, match="Read-only file system"):
        setup(root=[home / "bin"], apply=True)
    assert snapshot(home) == before


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[tui]\nx = 1",
        'mcp_servers = {a = {command = "x"}}',
        'mcp_servers.a.command = "x"',
        'mcp_servers.a.command = "x"\nmodel = "m"\n',
        'mcp_servers.a.command = "x"\nmcp_servers.a.args = []\n[tui]\nx = 1\n',
        '"mcp_servers".a.command = "x" # mine\nmodel = "m"\nmcp_servers.b.env.A = "1"\n',
        '[mcp_servers]\na.command = "x"\nb.command = "y"\n',
        '[mcp_servers.a]\ncommand = "x"\n[tui]\nx = 1\n[[skills.config]]\npath = "a"\n[mcp_servers.a.env]\nA = "1"\n',
        'mcp_servers.a.command = "x"\n[mcp_servers.b]\ncommand = "y"\n',
        'developer_instructions = """\n[mcp_servers.evex]\n"""\n# the end',
    ],
)
def test_every_way_to_write_a_toml_table(home, text):
    (home / CODEX).write_text(text)
    setup(root=[home], host=["codex"], apply=True)
    edited = values(home / CODEX)
    assert edited.pop("mcp_optional_startup_grace_ms") > 1000
    assert edited["mcp_servers"].pop("evex")["args"][0] == "--config"
    assert edited == {"mcp_servers": {}} | tomllib.loads(text)


def test_what_the_hosts_take_and_strict_readers_do_not(home):
    table = '[mcp_servers.a]\ncommand = "x"\nenv = {\n  A = "1",\n}\n'
    (home / CODEX).write_text(table)
    (home / CLAUDE).write_text('{"history": ["\\ud83d"], "mcpServers": {"evex": {"command": "old", "env": null}}}')
    setup(root=[home], host=["codex", "claude"], apply=True)
    assert (table in (home / CODEX).read_text(), list(values(home / CODEX)["mcp_servers"])) == (True, ["a", "evex"])
    assert values(home / CLAUDE)["mcpServers"]["evex"]["env"] == {"PATH": f"{home}/bin"}


def test_a_registration_in_dotted_keys_is_updated_and_undone(home):
    text = 'mcp_servers.evex.command = "old"\nmodel = "m"\nmcp_servers.evex.env.A = "1"\nmcp_servers.b.command = "x"\n'
    (home / CODEX).write_text(text)
    setup(root=[home], host=["codex"], apply=True)
    ours = values(home / CODEX)["mcp_servers"]["evex"]
    assert (Path(ours["command"]).name, ours["env"]["A"], values(home / CODEX)["model"]) == ("agent-bridge", "1", "m")

    (home / CODEX).write_text(f"# later\n{(home / CODEX).read_text()}")
    setup(undo=True)
    assert values(home / CODEX) == tomllib.loads(text)


@pytest.mark.slow
def test_a_terminal_is_asked(home):
    for answer, applied in [(b"n\n", False), (b"y\n", True)]:
        keyboard, terminal = pty.openpty()
        os.write(keyboard, answer)
        subprocess.run([BIN / "evex", "setup", "--root", home], stdin=terminal, check=True, capture_output=True)
        os.close(keyboard)
        os.close(terminal)
        assert (home / ".agent-bridge/config.json").exists() is applied


names = st.sampled_from(["a", "b", "//", '"}', "é"])
objects = st.dictionaries(names, st.recursive(names | st.integers(), lambda inner: st.dictionaries(names, inner)))


@given(objects, names, st.sampled_from([None, 0, 4, "\t"]))
def test_json_keys_are_put_and_removed(document, key, indent):
    text = documents.put("/* { */" + json.dumps(document, indent=indent), [key], [1], toml=False)
    assert documents.load(text, toml=False) == document | {key: [1]}
    document.pop(key, None)
    assert documents.load(documents.put(text, [key], None, toml=False), toml=False) == document
