"""What every benchmark shares: a clean environment, and one way to measure a command."""

import os
import re
import resource
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from evalfleet.filesystem.trees import remove_path
from tests.support.cli import PROGRAM, Cli
from tests.support.model_server import KEY
from tests.support.servers import Minio, Redis


@dataclass
class Measurement:
    wall: float
    cpu: float
    """Seconds that the whole machine was busy, so servers and workers count."""
    peak_mb: float
    """Of the largest single process."""
    output: str

    def format_line(self, name: str, reference_seconds: float | None = None) -> str:
        ratio = f"{self.wall / reference_seconds:7.2f}x" if reference_seconds else " " * 8
        return f"{name:<52}{ratio}{self.wall:9.2f} s{self.cpu:9.2f} cpu-s{self.peak_mb:7.0f} MB"


def _read_busy_seconds() -> float:
    times = psutil.cpu_times()
    return float(times.user + times.nice + times.system + times.irq + times.softirq)


def _read_peak_mb(pid: int) -> float:
    """The highest resident size that a process or any of its children has had."""
    with suppress(OSError, psutil.Error):
        members = [pid, *(child.pid for child in psutil.Process(pid).children())]
        status = "".join(Path(f"/proc/{member}/status").read_text() for member in members)
        return max(map(int, re.findall(r"VmHWM:\s+(\d+)", status)), default=0) * 1024 / 1e6
    return 0


def measure_command(
    argv: Sequence[str | Path], cwd: Path, env: dict[str, str], *, code: int = 0, watch: Sequence[int] = ()
) -> Measurement:
    """`watch` lists other processes, such as workers, whose peak memory counts, with their children's."""
    peak, done, roots = 0.0, threading.Event(), list(watch)

    def sample() -> None:
        nonlocal peak
        interval = 0.01
        while not done.wait(interval := min(interval * 1.3, 0.25)):
            peak = max([peak, *map(_read_peak_mb, roots)])

    threading.Thread(target=sample, daemon=True).start()
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        started, busy = time.perf_counter(), _read_busy_seconds()
        process = subprocess.Popen(argv, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=err)
        roots.append(process.pid)
        _, status, usage = os.wait4(process.pid, 0)
        wall, cpu = time.perf_counter() - started, _read_busy_seconds() - busy
        done.set()
        process.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        err.seek(0)
        if process.returncode != code:
            raise SystemExit(f"{argv} exited with {process.returncode}:\n{err.read()[-3000:]}")
        # The kernel's figure is exact, but starts from this process's own size.
        exact = usage.ru_maxrss if usage.ru_maxrss > 1.1 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss else 0
        return Measurement(wall, cpu, max(peak, exact * 1024 / 1e6), out.read())


def measure_evalfleet(cli: Cli, *arguments: object, code: int = 0, watch: Sequence[int] = ()) -> Measurement:
    return measure_command([PROGRAM, *map(str, arguments)], cli.directory, cli.env, code=code, watch=watch)


@contextmanager
def open_local_cli() -> Iterator[Cli]:
    cli = Cli(Path(tempfile.mkdtemp(prefix="bench-")))
    cli.env |= {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": "http://127.0.0.1:9999/v1"}  # unused unless a server is set
    try:
        yield cli
    finally:
        cli.close()
        remove_path(cli.directory)


@contextmanager
def open_fleet_cli() -> Iterator[Cli]:
    """With Redis and MinIO, and no worker yet."""
    with open_local_cli() as cli, Redis(cli.directory / "redis") as redis, Minio(cli.directory / "minio") as minio:
        cli.env |= minio.env | {"EVALFLEET_BROKER": redis.url, "EVALFLEET_STORE": minio.create_store_url()}
        yield cli
