import json
from pathlib import Path

import pytest
from pydantic import BaseModel

from evex.core.errors import EvexError
from evex.settings.load import load_settings
from mcp_bridge.address import locate
from mcp_bridge.config import ConfigSource
from tests.rigs import PROJECT


def write(content, name=".agent-bridge/config.json"):
    file = Path.home() / name
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return file


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_loads_as_editors_save_it(encoding):
    (root := Path.home() / "Mes projets/été").mkdir(parents=True)
    write('{\r\n "allowedRoots": ["~/Mes projets/été/"],\r\n "stateDir": "~/ét at"\r\n}\r\n'.encode(encoding))
    settings = load_settings()
    assert settings.allowed_roots == (root,)
    assert locate(ConfigSource()).socket == settings.address.socket == f"{Path.home()}/ét at/bridge.sock"


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b'{\n"stateDir": "/a",\n}', "line 3"),
        (
            b'{"policy": {"sandboxCeiling": "read-only", "sandboxCeiling": "full-access"}}',
            "'sandboxCeiling' appears twice",
        ),
        ('{\n"stateDir": "/é"}'.encode("cp1252"), "Line 2 .* UTF-8"),
        (b"", "line 1.* is empty"),
        (b"// mine\n{}", "no comments"),
        (b"```json\n{}\n```", "Markdown fence"),
        (b'{"allowedRoots": ["/a",]}', "Remove the comma"),
        ("{“stateDir”: 1}".encode(), "straight double quotes"),
        (b"[]", "one JSON object"),
        (b"[" * 100_000, "as JSON"),
        (b" " * 2**21, "larger than"),
        ({"allowed_roots": []}, "nearest valid name is 'allowedRoots'"),
        ({"defaults": {"timeoutSec": 0}}, "defaults.timeoutSec"),
        ({"server": {"adminPort": "x"}}, "server.adminPort"),
        ({"stateDir": "here"}, "stateDir: the path is relative"),
        ({"stateDir": "~nobody-at-all/x"}, "unknown ~name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_names_the_key_or_line(content, named):
    file = write(content)
    with pytest.raises(EvexError, match=named) as refusal:
        load_settings()
    assert str(file) in refusal.value.message


def test_the_order_of_sources(monkeypatch):
    def state(config=None):
        assert locate(ConfigSource(config)).state_dir == str(load_settings(config).state_dir)
        return load_settings(config).state_dir.name

    home = str(Path.home())
    write({"allowedRoots": [home], "stateDir": "~/default"})
    assert state() == "default"
    monkeypatch.setenv("AGENT_BRIDGE_BUNDLE_MODE", "1")
    monkeypatch.setenv("AGENT_BRIDGE_ALLOWED_ROOT", home)
    assert state() == "bundle"
    monkeypatch.setenv("AGENT_BRIDGE_CONFIG", str(write({"allowedRoots": [home], "stateDir": "~/variable"}, "a.json")))
    assert state() == "variable"
    named = write({"allowedRoots": [home], "stateDir": "~/flag"}, "b.json")
    assert state(named) == "flag"
    monkeypatch.setenv("EVEX_STATE_DIR", "~/override")
    assert state(named) == "override"


def test_bundle_mode(monkeypatch):
    monkeypatch.setenv("AGENT_BRIDGE_BUNDLE_MODE", "true")
    with pytest.raises(EvexError, match="AGENT_BRIDGE_ALLOWED_ROOT"):
        load_settings()
    monkeypatch.setenv("AGENT_BRIDGE_ALLOWED_ROOT", "~")
    monkeypatch.setenv("AGENT_BRIDGE_SANDBOX_CEILING", "${user_config.ceiling}")
    monkeypatch.setenv("AGENT_BRIDGE_ENABLE_CODEX", "0")
    settings = load_settings()
    assert settings.allowed_roots == (settings.defaults.cwd,) == (Path.home(),)
    assert settings.policy.sandbox_ceiling == settings.defaults.sandbox == "read-only"
    assert [settings.agents.of(name).enabled for name in ("codex", "claude", "gemini")] == [False, True, False]
    for name, text, named in [("REMOTE_EGRESS", "1", "ENABLE_MANUS"), ("ENABLE_GEMINI", "yes", "ENABLE_GEMINI")]:
        monkeypatch.setenv(f"AGENT_BRIDGE_{name}", text)
        with pytest.raises(EvexError, match=named):
            load_settings()


def test_the_example_loads_and_shows_every_key():
    def missing(section, path=""):
        for name, field in type(section).model_fields.items():
            if name not in section.model_fields_set:
                yield path + field.alias
            elif isinstance(value := getattr(section, name), dict):
                for entry in list(value.values())[:1]:
                    yield from missing(entry, f"{path}{field.alias}.") if isinstance(entry, BaseModel) else ()
            # The agents' sections are alike, and the first shows them.
            elif isinstance(value, BaseModel) and field.alias not in ("claude", "gemini"):
                yield from missing(value, f"{path}{field.alias}.")

    example = PROJECT / "config.example.json"
    assert list(missing(load_settings(example))) == []


@pytest.mark.parametrize(
    ("name", "value", "named"),
    [
        ("OPENHANDS_API_KEY", "hidden\nkey", "OPENHANDS_API_KEY: .* one line"),
        ("EVEX_HOST_TOKEN", "hidden\udcff", "EVEX_HOST_TOKEN: .* ASCII"),
        ("OPENHANDS_URL", "http://user:hidden", "openhands.url: .* port"),
        ("EVEX_TOOLSETS", "[" * 50_000, "EVEX_TOOLSETS is not valid JSON"),
    ],
    ids=range(4),
)
def test_a_broken_variable_is_named_and_not_quoted(monkeypatch, name, value, named):
    monkeypatch.setenv(name, value)
    with pytest.raises(EvexError, match=named) as refusal:
        load_settings()
    assert "hidden" not in refusal.value.message


def test_a_key_may_end_in_a_newline(monkeypatch):
    monkeypatch.setenv("OPENHANDS_API_KEY", "key\n")
    assert load_settings().secrets.openhands_api_key.get_secret_value() == "key"
