"""Files in a project that make something run with nobody asking for it. Paths are relative, with slashes."""

import re

# These make the user's own agents run commands outside any sandbox.
AGENT_CONFIGS = (".claude", ".codex", ".gemini", ".mcp.json")

_FILES = (
    *(".envrc", "mise.toml", ".mise.toml", "mise.local.toml", ".exrc", ".nvim.lua", ".dir-locals.el"),
    *(".pre-commit-config.yaml", "lefthook.yml", "lefthook.yaml", ".lefthook.yml", ".devcontainer.json"),
    *(".gitlab-ci.yml", ".travis.yml", "azure-pipelines.yml", "bitbucket-pipelines.yml", "Jenkinsfile"),
    *(".envrc.local", ".mise.local.toml", "mise/config.toml", ".mise/config.toml", ".idea/watcherTasks.xml"),
    *("lefthook-local.yml", ".lefthook.yaml", "lefthook.toml", ".drone.yml", ".woodpecker.yml", "cloudbuild.yaml"),
    *(".cursor/mcp.json", ".cursor/hooks.json", "opencode.json", "opencode.jsonc"),
)
_FOLDERS = (
    *(".vscode", ".zed", ".run", ".idea/runConfigurations", ".devcontainer", ".husky", ".githooks"),
    *(".github/workflows", ".github/actions", ".github/hooks", ".circleci", ".buildkite", ".forgejo/workflows"),
    *(".gitea/workflows", ".gitlab/ci", ".woodpecker", ".lefthook"),
    *(".opencode", ".qwen", ".cline", ".agents/plugins"),
)
# A quick first test of a file outside those folders, in lower case.
NAME_ENDINGS = (*(name.rpartition("/")[2].lower() for name in _FILES), ".code-workspace")


def _any_of(names: tuple[str, ...]) -> str:
    return "|".join(map(re.escape, names))


# In any case, since the file system may not tell them apart.
is_agent_config = re.compile(rf"(^|/)({_any_of(AGENT_CONFIGS)})(/|$)", re.IGNORECASE).search
runs_by_itself = re.compile(
    rf"(^|/)(({_any_of(_FILES)})$|({_any_of(_FOLDERS)})(/|$))|\.code-workspace$", re.IGNORECASE
).search
