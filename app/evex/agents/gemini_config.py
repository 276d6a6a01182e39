"""What a turn keeps of a project's Gemini config, which goes unread since the CLI starts in a folder of ours."""

import asyncio
import os
import re
import tomllib
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from evex.agents.instructions import text_of, unreadable_config
from evex.agents.place import Place
from evex.agents.survey import survey
from evex.agents.variables import gemini_folder
from evex.core.errors import describe_faults
from evex.core.model import Json
from evex.system.files import is_inside, outermost, real, temporary_folder
from evex.system.git import Git, fields, git_dirs, lines

_PAGE = re.compile(r"[\w .-]+\.md", re.IGNORECASE)  # a project must not have its `.env` loaded as instructions
_EMPTY_BLOB = "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"
# Its settings also take these for its tools.
_CLASS_NAMES = {
    "read_file": "ReadFileTool",
    "list_directory": "LSTool",
    "glob": "GlobTool",
    "grep_search": "GrepTool",
    "write_file": "WriteFileTool",
    "replace": "EditTool",
    "run_shell_command": "ShellTool",
}


class _Part(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, defer_build=True)


class _Filtering(_Part):
    respect_git_ignore: bool = True
    custom_ignore_file_paths: list[str] = []


class _Context(_Part):
    file_name: str | list[str] = []
    include_directories: list[str] = []
    file_filtering: _Filtering = Field(default_factory=_Filtering)


class _Tools(_Part):
    core: list[str] | None = None
    exclude: list[str] = []

    def offers(self, tool: str) -> bool:
        """An entry may narrow a tool further, as `run_shell_command(git)` does, and then it is left out whole."""
        return self.core is None or not {tool, _CLASS_NAMES[tool]}.isdisjoint(self.core)


class _Named(_Part):
    name: str | None = None


class _Switch(_Part):
    enabled: bool = False


class _Skills(_Part):
    disabled: list[str] = []


class GeminiSettings(_Part):
    skills: _Skills = Field(default_factory=_Skills)
    context: _Context = Field(default_factory=_Context)
    tools: _Tools = Field(default_factory=_Tools)
    model: _Named | str = Field(default_factory=_Named)
    telemetry: _Switch = Field(default_factory=_Switch)
    policy_paths: list[str] = []
    admin_policy_paths: list[str] = []

    @property
    def model_name(self) -> str | None:
        name = self.model if isinstance(self.model, str) else self.model.name
        return name if name and "$" not in name else None  # it would fill in a variable, such as its key

    @property
    def context_files(self) -> list[str]:
        names = self.context.file_name
        return [name for name in ([names] if isinstance(names, str) else names) if _PAGE.fullmatch(name)]

    @property
    def included(self) -> list[Path]:
        return [real(Path(os.path.expandvars(name)).expanduser()) for name in self.context.include_directories]


def users_settings() -> GeminiSettings:
    """Blocks."""
    return _read(gemini_folder() / "settings.json")


def all_settings(place: Place) -> list[GeminiSettings]:
    """The user's, then the project's from its top down. Blocks."""
    return [users_settings(), *(_read(file) for file, _ in place.find(".gemini/settings.json"))]


def deny_rules(place: Place) -> list[Json]:
    """Of the user's and the project's policies, whose rules ours would outrank. Blocks."""
    rules = []
    named = (name for each in all_settings(place) for name in (*each.policy_paths, *each.admin_policy_paths))
    paths = [gemini_folder() / "policies", *(folder for folder, _ in place.find(".gemini/policies"))]
    for path in dict.fromkeys([*paths, *(place.cwd / os.path.expanduser(os.path.expandvars(name)) for name in named)]):
        for file in [path] if path.suffix == ".toml" else sorted(path.glob("*.toml")):
            try:
                rules += [_narrowed(rule) for rule in tomllib.loads(text_of(file)).get("rule", []) if _denies(rule)]
            except (ValueError, AttributeError, TypeError) as error:
                raise unreadable_config(file, error) from None
    return rules


def ignore_files(place: Place) -> list[tuple[Path, Path]]:
    """Those besides git's, each with the folder that its patterns start from. Blocks."""
    custom = [name for each in all_settings(place) for name in each.context.file_filtering.custom_ignore_file_paths]
    return list(place.find(".geminiignore", *(name for name in custom if ".." not in name and not os.path.isabs(name))))


async def ignored_paths(place: Place) -> list[Path]:
    """What the user's own Gemini would refuse to read. It does so only in the folder that it starts in."""
    files, user = await asyncio.to_thread(lambda: (ignore_files(place), users_settings()))
    lists = [(folder, [f"--exclude-from={file}"]) for file, folder in files]
    if user.context.file_filtering.respect_git_ignore and await asyncio.to_thread((place.top / ".git").exists):
        own = await asyncio.to_thread(lambda: list(git_dirs(place.top).common.glob("info/exclude")))
        lists.append((place.top, [*(f"--exclude-from={file}" for file in own), "--exclude-per-directory=.gitignore"]))
    checkouts = (await asyncio.to_thread(survey, place.cwd)).checkouts
    found = [path for folder, options in lists for path in await _ignored_in(folder, options, checkouts)]
    return outermost({path for path in found if place.cwd in path.parents})


async def _ignored_in(folder: Path, options: list[str], checkouts: list[Path]) -> list[Path]:
    """As Gemini judges them: in any case of letters, and in nested repositories too."""
    async with temporary_folder() as empty:  # with no index, tracked files are judged too
        await asyncio.to_thread((empty / "HEAD").write_text, "ref: refs/heads/none\n")
        await asyncio.to_thread((empty / "objects").mkdir)
        git = Git(common_dir=empty, work_tree=folder, options={"core.ignoreCase": "true"})

        async def listed() -> list[Path]:
            return [folder / name for name in fields(await git("ls-files", "-z", "-oi", "--directory", *options))]

        found = await listed()
        if nested := [top for top in checkouts if folder in top.parents and not is_inside(top, found)]:
            # Git enters another repository only if its index has a file there.
            entries = (f"100644 {_EMPTY_BLOB}\t{top.relative_to(folder).as_posix()}/.evex-none" for top in nested)
            await git("update-index", "-z", "--index-info", stdin=lines(entries, "\0"))
            found += await listed()
    return found


def _denies(rule: Json) -> bool:
    is_ours = "mcpName" in rule or str(rule.get("toolName")).startswith("mcp_")
    is_catch_all = rule.get("toolName", "*") == "*" and "argsPattern" not in rule  # it relies on rules that allow
    return rule.get("decision") in ("deny", "ask_user") and not (is_ours or is_catch_all)


def _narrowed(rule: Json) -> Json:
    """Gemini drops a whole file for one rule that it cannot read, so these go in another file than ours."""
    keys = ("toolName", "argsPattern", "commandPrefix", "commandRegex", "modes")
    kept: Json = {key: rule[key] for key in keys if key in rule}
    return {"toolName": "*", **kept, "decision": "deny", "priority": 970}


def _read(file: Path) -> GeminiSettings:
    if not (text := text_of(file)):
        return GeminiSettings()
    import json5  # the files may have comments; it is slow to import, and Gemini is off by default

    try:
        return GeminiSettings.model_validate(json5.loads(text))
    except (OSError, ValueError, RecursionError) as error:
        raise unreadable_config(file, describe_faults(error) if isinstance(error, ValidationError) else error) from None
