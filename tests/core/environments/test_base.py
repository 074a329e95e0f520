"""A backend runs commands in any `Environment`."""

import os
import tempfile
from pathlib import Path

import pytest

from evalfleet.environments.base import Environment, Mount, User
from evalfleet.errors import HarnessError
from evalfleet.sandbox.base import Command, SandboxSpec, TruncatingBuffer
from evalfleet.sandbox.selection import open_sandbox_backend
from evalfleet.settings import Settings
from scripts.tools import ensure_conda_bin
from tests.support.cli import write_files


class DirectoryEnvironment(Environment):
    """The host's system directories, and `directory` at /app."""

    workdir = "/src"
    user = User("app", 1234, 4321, "/root")

    def __init__(self, directory):
        self._directory = directory
        self.variables = {"PATH": "/app:/usr/bin:/bin", "GREETING": "hello"}
        self.home_files = {".config/app": b"configured\n"}

    def build_root(self, scratch, hidden_paths, host_programs):
        system = [Mount("ro-bind", path, path) for path in ("/usr", "/bin", "/lib", "/lib64") if os.path.exists(path)]
        return [*system, Mount("ro-bind", str(self._directory), "/app")]

    def has_program(self, name):
        return (self._directory / name).exists()


@pytest.fixture
def spec(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{ensure_conda_bin('bubblewrap')}:/usr/bin:/bin")
    (tmp_path / "session/scratch").mkdir(parents=True)
    environment = DirectoryEnvironment(write_files(tmp_path / "app", {"greet": "#!/bin/sh\necho $GREETING"}))
    return SandboxSpec(Path(tempfile.mkdtemp(dir=tmp_path / "session/scratch")), environment=environment)


def test_a_command_sees_only_the_environment_of_its_spec(spec):
    script = "greet; pwd; id -u; id -g; echo $HOME; cat ~/.config/app; echo ${EMAIL-unset}; test -e /etc || touch new"
    with open_sandbox_backend(Settings(sandbox="bubblewrap"), spec.scratch.parent) as backend:
        sandbox, output = backend.create_sandbox(spec), TruncatingBuffer()
        assert sandbox.run(Command(["sh", "-ec", script], 30, output)).code == 0
    assert str(output).split() == ["hello", "/src", "1234", "4321", "/root", "configured", "unset"]
    assert (sandbox.workspace.root / "new").exists()
    assert (sandbox.has_program("greet"), sandbox.has_program("bwrap")) == (True, False)


def test_the_process_backend_rejects_a_custom_environment(spec):
    with open_sandbox_backend(Settings(sandbox="process"), spec.scratch.parent) as backend, pytest.raises(HarnessError):
        backend.create_sandbox(spec)
