"""What a sandboxed agent may read: its project, the system, toolchains, caches and what was named. Blocks."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from evex.agents.place import Place
from evex.agents.variables import claude_folder, codex_folder, gemini_folder
from evex.core.errors import EvexError
from evex.core.sandbox import Environment
from evex.settings import Settings
from evex.settings.local import CliAgent
from evex.system import sandbox, toolchains
from evex.system.files import is_inside, outermost, real
from evex.system.git import git_dirs

_CACHES = (
    *(f".cache/{name}" for name in ("pip", "uv", "pypoetry", "go-build", "yarn", "node", "pre-commit", "deno")),
    *(f".cache/{name}" for name in ("ms-playwright", "puppeteer", "Cypress", "huggingface/hub", "bazelisk")),
    *(f"Library/Caches/{name}" for name in ("pip", "pypoetry", "go-build", "Yarn", "ms-playwright")),
    *(".npm/_cacache", ".yarn/berry/cache", ".bun/install", ".local/share/pnpm", ".virtualenvs", ".nuget/packages"),
    *(".local/share/virtualenvs", ".gradle/caches", ".gradle/wrapper", ".gradle/jdks", ".pub-cache/hosted"),
)
# Closed even inside a folder that is open, such as a home folder that is a root, unless they are named themselves.
_LOGINS = (
    *(".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker/config.json", ".password-store", ".vault-token"),
    *(".config/gh", ".config/glab-cli", ".config/gcloud", ".config/git/credentials", ".git-credentials", ".netrc"),
    *(".npmrc", ".pypirc", ".cargo/credentials.toml", ".m2/settings.xml", ".local/share/keyrings", "Library/Keychains"),
    *(".cargo/credentials", ".gem/credentials", ".gradle/gradle.properties", ".yarnrc.yml", ".cache/huggingface/token"),
    *(".pgpass", ".my.cnf", ".oci", ".terraform.d/credentials.tfrc.json", ".local/share/opencode/auth.json"),
    *(".config/hub", ".config/op", ".config/rclone", ".config/sops", ".config/github-copilot"),
)
_MOVED_LOGINS = (
    *("GH_CONFIG_DIR", "GNUPGHOME", "AWS_SHARED_CREDENTIALS_FILE", "AZURE_CONFIG_DIR", "CLOUDSDK_CONFIG", "NETRC"),
    *("KUBECONFIG", "GOOGLE_APPLICATION_CREDENTIALS", "PASSWORD_STORE_DIR", "NPM_CONFIG_USERCONFIG"),
)
# A CLI's config may hold a gateway's key, or an MCP server's, and so may the copies of it.
_CODEX_SECRETS = ("auth.json*", ".credentials.json", "*config.toml*", ".env")
_CLAUDE_SECRETS = (".credentials.json*", "settings.json*", ".claude.json*", "backups")
_GEMINI_SECRETS = ("oauth_creds.json", "*-oauth-tokens.json", "gemini-credentials.json", "settings.json*", ".env")


@dataclass(frozen=True)
class Readable:
    readable: Sequence[Path]  # resolved; none lies inside another
    named: Sequence[Path]  # those of them that the caller or the config asked for
    hidden: Sequence[Path]  # inside those

    def allows(self, path: Path) -> bool:
        return is_inside(real(path), self.readable) and not is_inside(real(path), self.hidden)


def access_of(
    settings: Settings,
    place: Place,
    *,
    environment: Environment | None,
    add_dirs: Iterable[Path],
    search_path: str,
    needed: Iterable[Path],
) -> Readable:
    """`needed` is what the CLI itself brings: its program, and the user's skills."""
    home = real(Path.home())
    checkout = [place.checkout] if place.checkout != place.top else []
    programs = toolchains.readable(search_path, toolchains.COMMON_PROGRAMS)
    shared = _existing([*map(Path, sandbox.SYSTEM), *programs, *(home / name for name in _CACHES), *needed])
    # A project may lie in a folder of the system, such as /opt.
    private = [home, real(settings.workspace_root), *settings.allowed_roots]
    granted = _existing([*settings.policy.readable, *(environment.readable if environment else ())])
    named = [*(part for path in granted for part in _without(path, checkout)), *add_dirs]
    own = [place.top, *([] if environment else _repository(place.top))]
    readable = outermost({*(part for path in shared for part in _without(path, private)), *named, *own})
    closed = (path for path in logins() if not _holds_any(path, [*named, place.cwd]))
    hidden = {*secret_paths(settings), *_existing(map(Path, sandbox.SYSTEM_SECRETS)), *closed}
    return Readable(readable, outermost(set(named)), outermost({path for path in hidden if is_inside(path, readable)}))


def logins() -> set[Path]:
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    paths = [Path.home() / name for name in _LOGINS]
    paths += [config / name.removeprefix(".config/") for name in _LOGINS if name.startswith(".config/")]
    moved = (path for name in _MOVED_LOGINS for path in os.environ.get(name, "").split(os.pathsep))
    return _existing([*paths, *map(Path, filter(os.path.isabs, moved))])


def agents_folders() -> dict[Path, tuple[str, ...]]:
    """Each CLI's, with the secrets in it. Beside the one in use, the usual one may hold another account's."""
    usual = {".codex": _CODEX_SECRETS, ".claude": _CLAUDE_SECRETS, ".gemini": _GEMINI_SECRETS}
    in_use = {codex_folder(): _CODEX_SECRETS, claude_folder(): _CLAUDE_SECRETS, gemini_folder(): _GEMINI_SECRETS}
    return {Path.home() / name: secrets for name, secrets in usual.items()} | in_use


def secret_paths(settings: Settings) -> list[Path]:
    """The existing files and folders that no sandboxed agent may read or write. None lies inside another."""
    agents = [agent for _, agent in settings.agents if isinstance(agent, CliAgent)]
    candidates = [
        settings.state_dir,
        settings.file,
        settings.secrets.directory,
        settings.workspace_root / "control",
        settings.server.socket and settings.server.socket.with_name(settings.server.socket.name + ".key"),
        *(agent.provider.api_key_file for agent in agents),
        settings.agents.manus.credential_file,
        *(path for folder, names in agents_folders().items() for name in names for path in folder.glob(name)),
        *Path.home().glob(".claude.json*"),
    ]
    return outermost(_existing(filter(None, candidates)))


def refuse_writing_over_us(settings: Settings, cwd: Path) -> None:
    """Denying a path is not enough: a writer could move its parent and put a config of its own in its place."""
    for path in (settings.file, settings.state_dir):
        if path and path.is_relative_to(cwd):
            raise EvexError(
                "SANDBOX_UNAVAILABLE",
                f"An agent that writes in {cwd} could replace {path} and raise its own limits. "
                "Pass a narrower cwd, or have the user move that out of the project.",
            )


def _repository(top: Path) -> list[Path]:
    """Where git keeps a linked worktree or a submodule. An agent may have written the `.git` file that says so."""
    found = git_dirs(top)
    is_submodule = any(found.common.is_relative_to(above / ".git/modules") for above in top.parents)
    return [found.common] if found.is_linked or is_submodule else []


def _existing(paths: Iterable[Path]) -> set[Path]:
    return {real(path) for path in set(paths) if os.path.exists(path)}


def _holds_any(folder: Path, paths: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder) for path in paths)


def _without(folder: Path, closed: Sequence[Path]) -> Iterator[Path]:
    """The paths that open all of a folder but these."""
    if not _holds_any(folder, closed):
        yield folder
    elif folder not in closed:
        yield from (part for entry in folder.iterdir() if not entry.is_symlink() for part in _without(entry, closed))
