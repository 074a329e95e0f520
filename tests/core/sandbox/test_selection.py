"""Opening a backend is safe in any process, such as a notebook's."""

import ctypes
import os
import pickle
import signal
import tempfile
import threading
from pathlib import Path

import psutil
import pytest

from evalfleet.sandbox.base import Command, SandboxSpec, TruncatingBuffer
from evalfleet.sandbox.selection import open_sandbox_backend
from evalfleet.settings import Settings
from scripts.tools import ensure_conda_bin

PR_GET_CHILD_SUBREAPER = 37


@pytest.fixture(params=["bubblewrap", "process"])
def settings(request, monkeypatch):
    monkeypatch.setenv("PATH", f"{ensure_conda_bin('bubblewrap')}:/usr/bin:/bin")
    return Settings(sandbox=request.param)


def read_process_state():
    subreaper = ctypes.c_int()
    ctypes.CDLL(None).prctl(PR_GET_CHILD_SUBREAPER, ctypes.byref(subreaper), 0, 0, 0)
    return {
        "subreaper": subreaper.value,
        "namespaces": sorted(os.readlink(path) for path in Path("/proc/thread-self/ns").iterdir()),
        "threads": set(threading.enumerate()),
        "children": set(psutil.Process().children()),
        "descriptors": set(os.listdir("/proc/self/fd")),
        "handlers": [signal.getsignal(number) for number in signal.Signals],
        "variables": dict(os.environ),
        "directory": Path.cwd(),
    }


def test_opening_a_backend_leaves_the_calling_process_unchanged(settings, tmp_path):
    expected = read_process_state()
    with open_sandbox_backend(settings, tmp_path) as backend:
        assert backend.name == settings.sandbox
        assert read_process_state() == expected


def test_an_unpickled_backend_runs_commands(settings, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    with open_sandbox_backend(settings, scratch) as original:
        backend, output = pickle.loads(pickle.dumps(original)), TruncatingBuffer()
        sandbox = backend.create_sandbox(SandboxSpec(Path(tempfile.mkdtemp(dir=scratch))))
        assert sandbox.run(Command(["sh", "-c", "echo $USER"], 30, output)).code == 0
        assert str(output) == "sandbox"
