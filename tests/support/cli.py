"""Driving the real `evalfleet` command in a clean environment."""

import json
import os
import secrets
import subprocess
import sys
import textwrap
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

import evalfleet
from scripts.tools import ensure_conda_bin
from tests.support.servers import wait_until

ROOT = Path(__file__).resolve().parents[2]
SMOKE = ROOT / "tasks/smoke"
PROGRAM = str(Path(sys.executable).with_name("evalfleet"))
_TRUST = ("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS")


def write_files(directory, files):
    """Write {relative path: text or bytes}. Text is dedented, and made executable if it starts with #!."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        data = content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode()
        path.write_bytes(data)
        if data.startswith(b"#!"):
            path.chmod(0o755)
    return directory


def build_shell_agent_flags(script):
    return "--agent", "command", "--agent-cmd", json.dumps(["sh", "-c", script])


def find_processes(word):
    """Live processes with this word, which a test makes unique, on their command line."""
    psutil.process_iter.cache_clear()  # or a new process could be taken for a dead one that had its id
    return [p for p in psutil.process_iter(["cmdline"]) if word in " ".join(p.info["cmdline"] or [])]


@dataclass
class Result:
    exit_code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def text(self):
        return self.out + self.err


class Cli:
    """`cli("run", suite, "--agent", "noop", code=1)`. The store and broker come from `env`."""

    def __init__(self, directory):
        self.directory, self.prefix, self._started = directory, [], []
        (directory / "home").mkdir(parents=True, exist_ok=True)
        path = [Path(sys.executable).parent, ensure_conda_bin("bubblewrap"), "/usr/bin", "/bin"]
        self.env = {
            "PATH": ":".join(map(str, path)),
            "HOME": str(directory / "home"),
            "LANG": "C.UTF-8",
            "AWS_EC2_METADATA_DISABLED": "true",
            "DO_NOT_TRACK": "1",
            "EVALFLEET_STORE": str(directory / "store"),
            **{name: os.environ[name] for name in _TRUST if name in os.environ},
        }

    def add_to_path(self, directory):
        self.env["PATH"] = f"{directory}:{self.env['PATH']}"

    def start(self, *arguments, env=None, **options):
        """Start a command and return its Popen. It is killed when the test ends."""
        process = subprocess.Popen(
            [*self.prefix, PROGRAM, *map(str, arguments)],
            cwd=self.directory,
            env=self.env | (env or {}),
            text=True,
            start_new_session=True,
            **{"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
        )
        self._started.append(process)
        return process

    def __call__(self, *arguments, code=0, env=None, timeout=240):
        """Run a command, and check its exit code unless `code` is None."""
        process = self.start(*arguments, env=env)
        out, err = process.communicate(timeout=timeout)
        assert code in (None, process.returncode), f"exit {process.returncode}, not {code}\n{out}\n{err}"
        return Result(process.returncode, out, err)

    def worker(self, *arguments, env=None):
        """Start a worker and wait until it is ready. Its Popen has a `log` path."""
        log = self.directory / f"worker-{len(self._started)}.log"
        with log.open("w") as file:
            slots = () if "--slots" in arguments else ("--slots", "1")
            process = self.start("worker", *slots, *arguments, env=env, stdout=file, stderr=file)
        process.log_path = log
        wait_until(lambda: "is ready" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        return process

    def suite(self, files, name="suite"):
        return write_files(self.directory / name, files)

    def pull(self, run="latest"):
        """Pull a run, and return its trials' directories by id."""
        target = self.directory / f"pulled-{secrets.token_hex(4)}"
        store = self.env.get("EVALFLEET_STORE", "")
        if store.startswith("/") and not self.prefix:  # in this process, which saves starting another
            evalfleet.load_run(run, store=store).pull(target)
        else:
            self("pull", run, target)
        return {path.name: path for path in sorted(target.glob("trials/*"))}

    def grades(self, run="latest"):
        """Each trial's grade.json, or else its error.json, by id."""
        found = {trial: [*path.glob("grade.json"), *path.glob("error.json")] for trial, path in self.pull(run).items()}
        return {trial: json.loads(paths[0].read_text()) for trial, paths in found.items() if paths}

    def close(self):
        for process in self._started:
            if process.poll() is None:
                with suppress(psutil.Error):
                    for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                        with suppress(psutil.Error):
                            member.kill()
                process.kill()
                process.wait()
