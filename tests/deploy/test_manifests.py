"""Each deployment file is read by its own tool. Nothing here reaches an engine or a cluster."""

import json
import os
import shutil
import stat
from urllib.parse import urlsplit

import pytest
import yaml

from evex.settings.load import load_settings, setting_path
from evex.wiring.keys import signing_secrets
from tests.rigs import BIN, PROJECT
from tests.rigs.shipping import compose_services, run

WORKSPACE = "/home/openhands/workspace"


def make_secrets(folder):
    run(shutil.copy(PROJECT / "deploy/make-secrets", folder))
    return dict(line.split("=") for line in (folder / ".env").read_text().splitlines())


def test_secrets_are_private_and_never_replaced(tmp_path):
    secrets = make_secrets(tmp_path)
    assert len(set(secrets.values())) == 4
    assert stat.S_IMODE((tmp_path / ".env").stat().st_mode) == 0o600
    assert make_secrets(tmp_path) == secrets


@pytest.mark.real
def test_compose(tmp_path):
    services = compose_services(tmp_path)
    evex, openhands = services["evex"]["environment"], services["openhands"]["environment"]
    assert evex["OPENHANDS_API_KEY"] == openhands["OH_SESSION_API_KEYS_0"]
    assert not {evex["EVEX_MESSAGING_SECRET"], evex["EVEX_HOST_TOKEN"]} & set(openhands.values())
    for service in services.values():
        assert WORKSPACE in json.dumps(service["volumes"])
        assert all("127.0.0.1" in json.dumps(port) for port in service["ports"])


@pytest.mark.real
def test_kubernetes(tmp_path, monkeypatch):
    (rendered := tmp_path / "all.yaml").write_text(run("kubectl", "kustomize", PROJECT / "deploy/kubernetes"))
    objects = {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(rendered.read_text())}
    assert run(BIN / "kubernetes-validate", "--strict", rendered).count("passed for") == len(objects)

    # The pod's variables and mounted secrets must make settings that agree with its ports and its policy.
    pod = objects["Deployment", "evex"]["spec"]["template"]["spec"]["containers"][0]
    variables = {each["name"]: each["value"] for each in pod["env"]}
    mounts = {each["name"]: each["mountPath"] for each in pod["volumeMounts"]}
    assert variables.pop("EVEX_SECRETS_DIR") == mounts["secrets"]
    assert all(map(setting_path, variables))
    for name, value in (secrets := make_secrets(tmp_path)).items():
        (tmp_path / name).write_text(value)
    for name, value in (variables | {"EVEX_SECRETS_DIR": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    settings = load_settings()
    assert signing_secrets(settings) == [secrets["EVEX_MESSAGING_SECRET"]]
    assert str(settings.workspace_root) == mounts["workspace"] == WORKSPACE
    allowed = {
        rule["ports"][0]["port"]: [peer["podSelector"]["matchLabels"] for peer in rule["from"]]
        for rule in objects["NetworkPolicy", "evex"]["spec"]["ingress"]
    }
    assert allowed == {
        urlsplit(settings.server.url).port: [objects["Deployment", "openhands"]["spec"]["selector"]["matchLabels"]],
        settings.server.admin_port: [{"evex/role": "trusted-host"}, {"evex/role": "operator"}],
    }
    assert [port["containerPort"] for port in pod["ports"]] == [settings.server.port, settings.server.admin_port]


@pytest.mark.real
def test_the_systemd_unit(tmp_path):
    unit, env = PROJECT / "deploy/evex.service", {**os.environ, "XDG_RUNTIME_DIR": str(tmp_path)}
    # It only warns of a key or value that it does not know.
    assert "evex.wiring.service" not in run("sh", "-c", 'systemd-analyze --user verify "$0" 2>&1', unit, env=env)
