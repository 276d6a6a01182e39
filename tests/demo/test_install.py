import subprocess

import pytest

from evex.demo.install import install_openhands

pytestmark = pytest.mark.online


def test_the_first_install_takes_nothing_from_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "venv.py").write_text("raise SystemExit('imported from the working directory')")
    (tmp_path / "uv.toml").write_text("not TOML")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("evex.demo.install.PACKAGES", ("idna",))  # any package shows it, and this one is small
    assert subprocess.run([install_openhands(tmp_path / "cache"), "-I", "-c", "import idna"]).returncode == 0
