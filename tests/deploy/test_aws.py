import json
import re
import subprocess
import sys
import threading
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import boto3
import pytest
from botocore import xform_name
from cfnlint.decode import cfn_yaml

from evalfleet.store import layout
from scripts.debian import ensure_program
from tests.support.cli import ROOT, write_files
from tests.support.linters import run_shellcheck
from tests.support.moto import mock_aws

AWS_DIRECTORY = ROOT / "deploy/aws"
RESOURCES = cfn_yaml.load(str(AWS_DIRECTORY / "template.yaml"))["Resources"]


def get_properties(name):
    return RESOURCES[name]["Properties"]


def test_cfn_lint_accepts_the_template():
    linter = Path(sys.executable).with_name("cfn-lint")
    result = subprocess.run([linter, AWS_DIRECTORY / "template.yaml"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")


@pytest.mark.parametrize("template", ["ControlTemplate", "WorkerTemplate"])
def test_user_data_passes_shellcheck_and_contains_no_secret_value(template):
    script = get_properties(template)["LaunchTemplateData"]["UserData"]["Fn::Base64"]["Fn::Sub"]
    assert run_shellcheck(re.sub(r"\$\{[\w:.]+\}", "value", script)) == ""
    assert "{{resolve:" not in script


def test_the_control_role_allows_exactly_the_drivers_calls():
    statements = get_properties("ControlRole")["Policies"][0]["PolicyDocument"]["Statement"]
    allowed = {xform_name(action) for action in re.findall(r"autoscaling:([A-Z]\w+)", json.dumps(statements))}
    assert allowed == set(re.findall(r"_client\.(\w+)\(", (ROOT / "producer/autoscale/aws.py").read_text()))


def test_the_store_policy_allows_deleting_only_derived_keys():
    statements = get_properties("StorePolicy")["PolicyDocument"]["Statement"]
    (statement,) = (item for item in statements if "Delete" in str(item["Action"]))
    patterns = [resource["Fn::Sub"].removeprefix("${Bucket.Arn}/") for resource in statement["Resource"]]
    derived = [layout.get_run_key("r", name) for name in (layout.STOP, layout.RESULTS, layout.TRIALS)]
    primary = [
        layout.get_trial_key("r", "t", name) for name in (layout.EVIDENCE, layout.GRADE, f"a/{layout.WORKSPACE}")
    ]
    keys = [*derived, *primary, layout.get_run_key("r", layout.PLAN), layout.get_blob_key("0")]
    assert [key for key in keys if any(fnmatch(key, pattern) for pattern in patterns)] == derived


def test_the_only_ingress_rule_is_from_workers_to_redis():
    rules = [
        rule
        for resource in RESOURCES.values()
        for rule in resource.get("Properties", {}).get("SecurityGroupIngress", [])
    ]
    assert [(rule["ToPort"], rule["SourceSecurityGroupId"]) for rule in rules] == [(6379, {"Ref": "WorkerFirewall"})]


def test_secrets_are_written_intact_to_private_files_and_never_printed(tmp_path):
    def write_secrets(keys):
        client.put_secret_value(SecretId="keys", SecretString=keys)
        flags = "--broker-host 127.0.0.1 --broker-secret broker --keys-secret keys --redis-conf redis.conf"
        argv = [sys.executable, AWS_DIRECTORY / "write_secrets.py", "secrets.env", *flags.split()]
        return subprocess.run(argv, cwd=tmp_path, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    key = "sk-$HOME `id` \"\\ '#"
    with mock_aws() as env:
        client = boto3.client("secretsmanager")
        for name in ("broker", "keys"):
            client.create_secret(Name=name, SecretString="hunter2")
        rejected, accepted = write_secrets("KEY=sk-1"), write_secrets(json.dumps({"KEY": f"{key}\n"}))
    assert rejected.returncode and "JSON object" in rejected.stdout and "sk-1" not in rejected.stdout
    assert (accepted.returncode, accepted.stdout) == (0, "")
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}
    # Within double quotes, systemd reads escapes as a shell does.
    script = '. ./secrets.env; printf "%s\n" "$KEY" "$EVALFLEET_BROKER"'
    values = subprocess.check_output(["sh", "-c", script], cwd=tmp_path, text=True).splitlines()
    assert values == [key, "redis://:hunter2@127.0.0.1:6379/0"]
    assert 'requirepass "hunter2"' in (tmp_path / "redis.conf").read_text()


def test_a_spot_notice_drains_the_worker_then_requeues_its_trials(tmp_path):
    notice_statuses = [404, 404, 200]

    class MetadataHandler(BaseHTTPRequestHandler):
        def do_PUT(self):
            self.send_reply(200 if self.headers["X-aws-ec2-metadata-token-ttl-seconds"] else 400, b"token")

        def do_GET(self):
            request = self.path, self.headers["X-aws-ec2-metadata-token"]
            is_authorized = request == ("/latest/meta-data/spot/instance-action", "token")
            self.send_reply(notice_statuses.pop(0) if is_authorized else 401, b"{}")

        def send_reply(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

    write_files(tmp_path, dict.fromkeys(("systemctl", "sleep"), '#!/bin/sh\necho "${0##*/} $*" >>calls\n'))
    with HTTPServer(("127.0.0.1", 0), MetadataHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {
            "PATH": f"{tmp_path}:{Path(ensure_program('curl', 'curl')).parent}:/usr/bin:/bin",
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        }
        subprocess.run([AWS_DIRECTORY / "watch-spot.sh"], cwd=tmp_path, env=env, check=True, timeout=60)
        server.shutdown()
    assert (tmp_path / "calls").read_text().splitlines() == [
        *["sleep 5"] * 2,
        "systemctl stop --no-block evalfleet-worker",
        "sleep 90",
        "systemctl kill --kill-whom=main --signal=TERM evalfleet-worker",
    ]
