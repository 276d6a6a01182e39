"""Windows runs a batch file through cmd.exe, which would read our arguments as commands."""

import re
from pathlib import PureWindowsPath

from evex.core.errors import EvexError

BATCH_SUFFIXES = (".cmd", ".bat")

# The lines that npm writes before the one that starts the program.
_NPM_PREAMBLE = re.compile(
    r"@ECHO off|GOTO start|:find_dp0|SET dp0=%~dp0|EXIT /b|:start|SETLOCAL|CALL :find_dp0|\) ELSE \(|\)"
    r'|IF EXIST "%dp0%\\node\.exe" \(|SET "_prog=(%dp0%\\node\.exe|node)"|SET PATHEXT=%PATHEXT:;\.JS;=;%',
    re.IGNORECASE,
)
_NPM_LAUNCH = re.compile(
    r"(endLocal & goto #_undefined_# 2>NUL \|\| title %COMSPEC% & (set PATHEXT=%PATHEXT:;\.JS;=;% & )?"
    r'(?P<node>"%_prog%") +)?"%dp0%\\(?P<entry>node_modules\\[\w@.\\ -]+)" +%\*',
    re.IGNORECASE,
)


def unwrap_launcher(launcher: PureWindowsPath, content: str, node: str) -> list[str]:
    """The command that an unedited npm launcher would run. Any other batch file is refused."""
    *preamble, last = [line.strip() for line in content.splitlines() if line.strip()] or [""]
    launch = _NPM_LAUNCH.fullmatch(last)
    if launch and launcher.suffix.lower() == ".cmd" and all(map(_NPM_PREAMBLE.fullmatch, preamble)):
        entry = PureWindowsPath(launch["entry"])
        contained = all(part.strip(". ") for part in entry.parts)
        if contained and (launch["node"] or entry.suffix.lower() == ".exe"):
            return [*([node] if launch["node"] else []), str(launcher.parent / entry)]
    raise EvexError(
        "UNSAFE_WINDOWS_BATCH_SHIM",
        f"{launcher} is a batch file that only a shell could run. Name the .exe, or the .cmd that npm installed.",
    )
