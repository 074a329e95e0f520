"""Copy secrets from Secrets Manager to private files, keeping them out of command lines and logs."""

import argparse
import json
import os
import re
import sys
from pathlib import Path

import boto3

_REDIS_SETTINGS = "bind * -::*\nappendonly yes\nmaxmemory-policy noeviction\n"


def parse_model_keys(text: str) -> dict[str, str]:
    try:
        keys = json.loads(text.removeprefix("\ufeff"))
    except ValueError:
        keys = None
    if not isinstance(keys, dict) or not all(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) for name in keys):
        sys.exit('ERROR: the secret of model keys must be a JSON object, such as {"ANTHROPIC_API_KEY": "..."}')
    return {name: str(value).strip() for name, value in keys.items()}


def format_environment_file(variables: dict[str, str]) -> str:
    escaped = {name: re.sub(r'[\\"`$]', r"\\\g<0>", value) for name, value in variables.items()}
    return "".join(f'{name}="{value}"\n' for name, value in escaped.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path, help="the environment file to write")
    parser.add_argument("--broker-host", required=True)
    parser.add_argument("--broker-secret", required=True)
    parser.add_argument("--keys-secret")
    parser.add_argument("--redis-conf", type=Path, help="also write the Redis configuration to this path")
    arguments = parser.parse_args()

    def fetch_secret(name: str) -> str:
        return str(boto3.client("secretsmanager").get_secret_value(SecretId=name)["SecretString"])

    password = fetch_secret(arguments.broker_secret)
    variables = parse_model_keys(fetch_secret(arguments.keys_secret)) if arguments.keys_secret else {}
    variables["EVALFLEET_BROKER"] = f"redis://:{password}@{arguments.broker_host}:6379/0"
    os.umask(0o077)
    arguments.target.write_text(format_environment_file(variables))
    if arguments.redis_conf:
        arguments.redis_conf.write_text(f"requirepass {json.dumps(password)}\n{_REDIS_SETTINGS}")


if __name__ == "__main__":
    main()
