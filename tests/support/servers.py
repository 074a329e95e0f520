"""Real Redis and MinIO servers on loopback."""

import secrets
import signal
import socket
import subprocess
import time

import boto3
import botocore.exceptions
import redis
from botocore.config import Config

from scripts.tools import ensure_conda_bin

_reserved_sockets = []


def reserve_port():
    """Return a port that stays bound, so that no other test gets it. `SO_REUSEADDR` lets a server listen on it."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    _reserved_sockets.append(reservation)
    if len(_reserved_sockets) > 100:
        _reserved_sockets.pop(0).close()
    return reservation.getsockname()[1]


def wait_until(condition, timeout=120, message="timed out waiting for the condition"):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, message
        time.sleep(0.05)
    return result


class Server:
    def __init__(self, directory, host="127.0.0.1"):
        directory.mkdir(parents=True, exist_ok=True)
        self.directory, self.host, self.port, self.password = directory, host, reserve_port(), secrets.token_hex(12)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception_info):
        self.kill()

    def start(self):
        argv, env = self.build_command()
        with (self.directory / "server.log").open("ab") as log:
            self.process = subprocess.Popen(argv, env=env, cwd=self.directory, stdout=log, stderr=log)
        wait_until(self.is_ready, message=f"see {self.directory}/server.log")

    def kill(self):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()


class Redis(Server):
    persistent = False
    extra_flags = ()

    @property
    def url(self):
        return f"redis://:{self.password}@{self.host}:{self.port}/0"

    @property
    def client(self):
        return redis.Redis.from_url(self.url, decode_responses=True)

    def create_user(self, rules):
        """Return the URL of a new user with these ACL rules."""
        name = secrets.token_hex(4)
        self.client.execute_command("ACL", "SETUSER", name, "on", f">{self.password}", *rules.split())
        return self.url.replace("//:", f"//{name}:")

    def build_command(self):
        options = {"bind": self.host, "port": self.port, "requirepass": self.password, "save": ""}
        options["appendonly"] = "yes" if self.persistent else "no"
        flags = [argument for name, value in options.items() for argument in (f"--{name}", str(value))]
        return [ensure_conda_bin("redis") / "redis-server", *flags, *self.extra_flags], {}

    def is_ready(self):
        try:
            return self.client.ping()
        except redis.RedisError:
            return False


class Minio(Server):
    bucket = "evals"

    @property
    def env(self):
        return {
            "AWS_ENDPOINT_URL": f"http://{self.host}:{self.port}",
            "AWS_ACCESS_KEY_ID": "evalfleet-tests",
            "AWS_SECRET_ACCESS_KEY": self.password,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    @property
    def client(self):
        return boto3.client(
            "s3",
            endpoint_url=self.env["AWS_ENDPOINT_URL"],
            aws_access_key_id=self.env["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=self.password,
            region_name="us-east-1",
            config=Config(retries={"total_max_attempts": 1}),
        )

    def create_store_url(self):
        return f"s3://{self.bucket}/{secrets.token_hex(4)}"

    def build_command(self):
        env = {
            "HOME": str(self.directory),
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        env |= {"MINIO_ROOT_USER": self.env["AWS_ACCESS_KEY_ID"], "MINIO_ROOT_PASSWORD": self.password}
        return [
            ensure_conda_bin("minio") / "minio",
            "server",
            "--quiet",
            "--address",
            f"{self.host}:{self.port}",
            "data",
        ], env

    def is_ready(self):
        try:
            client = self.client
            return client.list_buckets()["Buckets"] or client.create_bucket(Bucket=self.bucket)
        except botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError:
            return False
