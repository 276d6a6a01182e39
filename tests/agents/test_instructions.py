"""A home folder with years of config gives the model the same through EVEX as through the plain CLI."""

import json
import re

import pytest

from evex.demo.script import script
from tests.agents.test_reading import PLAIN, skill
from tests.rigs.repos import write

pytestmark = [pytest.mark.anyio, pytest.mark.real]


async def sent_by_both(bridge, clis, agent, cwd):
    """The marks in the first request of each."""

    def sent():
        first = next(
            text
            for request in clis.model.requests
            if "script:" in (text := json.dumps(request.body)) and '"tools"' in text
        )
        clis.model.requests.clear()
        return set(re.findall(r"M_[a-z_]+", first))

    clis.run(PLAIN[agent], script(), cwd)
    plain, options = sent(), {"cwd": str(cwd), "sandbox": "workspace-write", "wait_sec": 200}
    result = await bridge("delegate_task", agent=agent, prompt=script(), **options)
    assert result["status"] == "completed", result
    return plain, sent()


async def test_claude_with_a_style_a_plugin_and_imports_of_every_sort(bridge, clis, plain_project):
    market, plugin = clis.home / "market", clis.home / ".claude/plugins/cache/m/p/1"
    source = {"source": {"source": "directory", "path": str(market)}, "installLocation": str(market)}
    documents = {
        ".claude/settings.json": {
            "outputStyle": "Terse",
            "claudeMdExcludes": ["**/a.md"],
            "enabledPlugins": {"p@m": True},
        },
        ".claude/plugins/installed_plugins.json": {
            "version": 2,
            "plugins": {"p@m": [{"scope": "user", "installPath": str(plugin), "version": "1"}]},
        },
        ".claude/plugins/known_marketplaces.json": {"m": source | {"lastUpdated": "2026-01-01T00:00:00Z"}},
        "market/.claude-plugin/marketplace.json": {
            "name": "m",
            "owner": {"name": "o"},
            "plugins": [{"name": "p", "source": "./p"}],
        },
        "code/shop/.claude/settings.json": {"claudeMdExcludes": ["**/b.md"], "enabledPlugins": {"q@m": True}},
    }
    write(clis.home, {name: json.dumps(document) for name, document in documents.items()})
    write(market / "p", skills := {"skills/plugin/SKILL.md": skill("plugin")})
    write(plugin, skills)
    own = {
        "output-styles/short.md": "---\nname: Terse\n---\nM_style",
        "skills/crlf/SKILL.md": "---\r\nname: crlf\r\ndescription: >\r\n  M_folded\r\n\r\n  M_more\r\n---\r\nM_body",
        "commands/git/pr.md": "---\nallowed-tools: Bash\n---\n# M_heading\nM_body",
    }
    write(clis.home / ".claude", own)
    theirs = {
        "CLAUDE.md": "@AGENTS.md#part @a.png @big.png\n\n<!-- @old.md -->\n\n~~~\n@old.md\n~~~\n",
        "AGENTS.md": "M_import",
        "old.md": "M_old",
        "a.png": "\0M_picture",
        "big.png": "\0" * 2**21,
        ".claude/rules/a.md": "M_excluded_by_the_user",
        ".claude/rules/b.md": "M_excluded_by_the_project",
    }
    write(plain_project, theirs)

    plain, ours = await sent_by_both(bridge, clis, "claude", plain_project)

    assert ours == plain == {"M_style", "M_plugin", "M_folded", "M_more", "M_heading", "M_import"}


async def test_codex_in_a_folder_below_long_instructions_and_skills(bridge, clis, plain_project):
    config = clis.home / ".codex/config.toml"
    off = f'[[skills.config]]\npath = "{clis.home}/.agents/skills/M_off/SKILL.md"\nenabled = false\n'
    over_lines = "[tui]\ntable = {\n  a = 1,\n}\n"
    config.write_text(f"project_doc_max_bytes = 65536\n{config.read_text()}\n{off}{over_lines}")
    for folder, name in ((clis.home, "M_own"), (clis.home, "M_off"), (plain_project, "M_theirs")):
        write(folder / ".agents/skills" / name, {"SKILL.md": f"---\nname: {name}\ndescription: A skill\n---\n"})
    write(clis.home / ".codex", {"AGENTS.md": "M_shadowed", "AGENTS.override.md": "M_user"})
    write(plain_project, {"AGENTS.md": f"M_top {'Prose. ' * 8000} M_end", "src/AGENTS.md": "M_inner"})

    plain, ours = await sent_by_both(bridge, clis, "codex", plain_project / "src")

    assert ours == plain == {"M_user", "M_top", "M_end", "M_inner", "M_own", "M_theirs"}


async def test_gemini_with_extensions_and_a_skill_that_is_off(bridge, clis, plain_project):
    extensions = {
        "on/gemini-extension.json": '{"name": "on", "version": "1.0.0", "contextFileName": "RULES.md"}',
        "on/RULES.md": "M_extension",
        "on/skills/brought/SKILL.md": skill("brought"),
        "off/gemini-extension.json": '{"name": "off", "version": "1.0.0"}',
        "off/GEMINI.md": "M_off_here",
        "broken/gemini-extension.json": "{",
        "extension-enablement.json": json.dumps({"off": {"overrides": [f"{clis.home}/*", f"!{plain_project}/*"]}}),
    }
    write(clis.home / ".gemini/extensions", extensions)
    write(clis.home, {".agents/skills/shared/SKILL.md": skill("shared"), ".gemini/skills/old/SKILL.md": skill("old")})
    write(
        plain_project / ".gemini",
        {"skills/off/SKILL.md": skill("off"), "settings.json": '{"skills": {"disabled": ["off", "old"]}}'},
    )

    plain, ours = await sent_by_both(bridge, clis, "gemini", plain_project)

    assert ours == plain == {"M_extension", "M_brought", "M_shared"}
