"""Lint checks of the systemd units, cloud-init configuration and shell scripts."""

import json
import subprocess

import jsonschema
import pytest
import yaml

from scripts.debian import ensure_package, ensure_program
from scripts.tools import ensure_conda_bin
from tests.support.cli import ROOT
from tests.support.linters import run_shellcheck

DEPLOY = ROOT / "deploy"


@pytest.mark.parametrize("unit", sorted(DEPLOY.glob("systemd/*.service")), ids=lambda unit: unit.stem)
def test_systemd_accepts_every_setting_of_a_unit(unit, tmp_path):
    # A separate root, so that the host's units and programs are not read.
    units, programs = tmp_path / "etc/systemd/system", tmp_path / "opt/evalfleet/bin"
    for directory in (units, programs):
        directory.mkdir(parents=True)
    for name in ("evalfleet", "watch-spot.sh"):
        (programs / name).touch(0o755)
    (units / "sysinit.target").write_text("[Unit]\n")
    (units / unit.name).write_text(unit.read_text())
    prefix = [ensure_conda_bin("bubblewrap") / "bwrap", "--dev-bind", "/", "/", "--tmpfs", "/run"]  # it writes to /run
    argv = [*prefix, ensure_program("systemd-analyze", "systemd"), "verify", f"--root={tmp_path}", unit.name]
    result = subprocess.run(argv, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_user_data_matches_the_cloud_init_schema():
    (schema,) = ensure_package("cloud-init").rglob("schema-cloud-config-v1.json")
    text = (DEPLOY / "cloud-init.yaml").read_text()
    validator, user_data = jsonschema.Draft4Validator(json.loads(schema.read_text())), yaml.safe_load(text)
    assert text.startswith("#cloud-config\n")
    validator.validate(user_data)
    assert not validator.is_valid(user_data | {"write_files": [{"content": "no path"}]})
    assert run_shellcheck("\n".join(user_data["runcmd"])) == ""


@pytest.mark.parametrize("script", ["install.sh", "install_python.sh", "aws/watch-spot.sh"])
def test_shellcheck_accepts_the_script(script):
    assert run_shellcheck((DEPLOY / script).read_text()) == ""
