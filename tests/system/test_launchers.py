from pathlib import PureWindowsPath

import pytest

from evex.core.errors import EvexError
from evex.system.launchers import unwrap_launcher

LAUNCHER = PureWindowsPath(r"C:\Users\Zoë & co\npm\codex.cmd")
START = "@ECHO off\r\nGOTO start\r\n:find_dp0\r\nSET dp0=%~dp0\r\nEXIT /b\r\n:start\r\nSETLOCAL\r\nCALL :find_dp0\r\n"
SCRIPT = START + (
    '\r\nIF EXIST "%dp0%\\node.exe" (\r\n  SET "_prog=%dp0%\\node.exe"\r\n) ELSE (\r\n  SET "_prog=node"\r\n'
    "  SET PATHEXT=%PATHEXT:;.JS;=;%\r\n)\r\n\r\nendLocal & goto #_undefined_# 2>NUL || title %COMSPEC% & "
    '"%_prog%"  "%dp0%\\node_modules\\@openai\\codex\\bin\\codex.js" %*\r\n'
)


def test_an_npm_launcher_becomes_its_program():
    entry = str(LAUNCHER.parent / r"node_modules\@openai\codex\bin\codex.js")
    assert unwrap_launcher(LAUNCHER, SCRIPT, "node.exe") == ["node.exe", entry]
    native = START + '"%dp0%\\node_modules\\a\\a.exe"   %*\r\n'
    assert unwrap_launcher(LAUNCHER, native, "node.exe") == [str(LAUNCHER.parent / r"node_modules\a\a.exe")]


@pytest.mark.parametrize(
    ("launcher", "content"),
    [
        (LAUNCHER.with_suffix(".BAT"), SCRIPT),
        (LAUNCHER, ""),
        (LAUNCHER, "calc\r\n" + SCRIPT),
        (LAUNCHER, SCRIPT.replace("%*", "%* & calc")),
        (LAUNCHER, SCRIPT.replace("@openai", "..\\..")),
        (LAUNCHER, SCRIPT.replace("@openai", "%WHERE%")),
        (LAUNCHER, START + '"%dp0%\\node_modules\\a\\other.cmd" %*'),
    ],
)
def test_any_other_batch_file_is_refused(launcher, content):
    with pytest.raises(EvexError, match="UNSAFE_WINDOWS_BATCH_SHIM"):
        unwrap_launcher(launcher, content, "node.exe")
