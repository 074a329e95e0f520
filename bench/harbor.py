"""evalfleet beside Harbor on podman, in one run: python -m bench.harbor [--quick]

Both run the reference solutions of two tasks in tasks/harbor, on the same prebuilt images, which each has already
pulled. It needs root, iproute2 and iptables.
Everything is timed in namespaces that have only loopback, with a registry of their own.
"""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.measure import Measurement, measure_command, open_local_cli
from bench.peer_tools import NO_TELEMETRY_VARIABLES, install_python_peer
from bench.trials import CONCURRENCY, measure_passing_run
from scripts.debian import ensure_program
from scripts.tools import ensure_conda_bin
from tests.support.cli import ROOT, Cli, write_files
from tests.support.debian_layer import ensure_debian_layer
from tests.support.images import ImageRegistry, create_layer, read_debian_layer
from tests.support.servers import wait_until

OFFLINE = "--offline"
PODMAN = "podman=5.8"
TASKS = ("rank-clients", "start-service")


@contextmanager
def serve_podman(directory: Path) -> Iterator[dict[str, str]]:
    """Yield the environment of a podman whose state is in `directory`. docker-compose needs its API service."""
    programs, socket = ensure_conda_bin(PODMAN), directory / "api.sock"
    configuration = {
        "containers.conf": f"""
            containers.seccomp_profile = "{programs.parent}/share/containers/seccomp.json"
            containers.default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
            network.network_config_dir = "{directory}/networks"
            [engine]
            runtime = "runc"
            runtimes.runc = ["{directory}/runc"]
            cgroup_manager = "cgroupfs"
            events_logger = "none"
            lock_type = "file"
            stop_timeout = 0  # `sleep infinity` ignores SIGTERM, and would add 10 s to every trial
            tmp_dir = "{directory}/tmp"
            helper_binaries_dir = ["{programs.parent}/lib/podman"]
            compose_providers = ["{ensure_conda_bin("docker-compose")}/docker-compose"]
        """,
        "storage.conf": f"""
            [storage]
            driver = "overlay"
            graphroot = "{directory}/graph"
            runroot = "{directory}/run"
            options.overlay.skip_mount_home = "true"
        """,
        ".config/containers/policy.json": '{"default": [{"type": "insecureAcceptAnything"}]}',
    }
    write_files(directory, configuration)
    # conda-forge's runc would load the system's libseccomp, which may be too old.
    patchelf, libraries = Path(sys.executable).with_name("patchelf"), programs.parent / "lib"
    subprocess.run([patchelf, "--set-rpath", libraries, shutil.copy(programs / "runc", directory)], check=True)
    env = NO_TELEMETRY_VARIABLES | {
        "PATH": f"{programs}:/usr/sbin:/usr/bin:/sbin:/bin",
        "HOME": str(directory),
        "CONTAINERS_CONF": f"{directory}/containers.conf",
        "CONTAINERS_STORAGE_CONF": f"{directory}/storage.conf",
        "PODMAN_IGNORE_CGROUPSV1_WARNING": "1",
        "DOCKER_HOST": f"unix://{socket}",
    }
    with subprocess.Popen(["podman", "system", "service", "--time=0", env["DOCKER_HOST"]], env=env) as service:
        try:
            wait_until(socket.exists, message="podman's API service did not start")
            yield env
        finally:
            service.terminate()


def write_prebuilt_suite(suite: Path, registry: ImageRegistry, podman_env: dict[str, str]) -> Path:
    """Copy `TASKS` to `suite`, each with a `docker_image`, so that Harbor need not check a build in every trial."""
    base = registry.push_debian_image("debian:base")
    for name in TASKS:
        task, image = shutil.copytree(ROOT / "tasks/harbor" / name, suite / name), f"{registry.address}/{name}:1"
        for arguments in (["build", "--from", base, "--tag", image, task / "environment"], ["push", image]):
            argv = ["podman", *arguments, "--quiet", "--tls-verify=false"]
            subprocess.run(argv, env=podman_env, stdout=subprocess.DEVNULL, check=True)
        with (task / "task.toml").open("a") as file:
            file.write(f'\n[environment]\ndocker_image = "{image}"\n')
    return suite


def measure_harbor(cli: Cli, suite: Path, repeats: int, podman_env: dict[str, str]) -> Measurement:
    job = f"job-{repeats}"
    argv = [install_python_peer("harbor", "harbor"), "run", "-p", suite, "-a", "oracle", "-e", "podman", "-q", "-y"]
    argv += ["-k", str(repeats), "-n", str(CONCURRENCY), "-o", "jobs", "--job-name", job]
    cost = measure_command(argv, cli.directory, podman_env)
    results = [json.loads(path.read_text()) for path in cli.directory.glob(f"jobs/{job}/*/result.json")]
    outcomes = [result["exception_info"] or result["verifier_result"]["rewards"] for result in results]
    assert outcomes == [{"reward": 1}] * repeats * len(TASKS), outcomes
    return cost


def measure_reference(cli: Cli, suite: Path, repeats: int, concurrency: int) -> Measurement:
    return measure_passing_run(cli, "run", suite, "--agent", "reference", "--trials", repeats, "-j", concurrency)


def compare_throughput(cli: Cli, registry: ImageRegistry, repeats: int) -> None:
    with serve_podman(cli.directory / "podman") as podman_env:
        suite = write_prebuilt_suite(cli.directory / "suite", registry, podman_env)
        measure_harbor(cli, suite, 1, podman_env)
        measure_reference(cli, suite, 1, CONCURRENCY)
        costs = {
            "evalfleet": measure_reference(cli, suite, repeats, CONCURRENCY),
            "Harbor on podman": measure_harbor(cli, suite, repeats, podman_env),
        }
    trial_count = repeats * len(TASKS)
    print(f"{trial_count} trials, {CONCURRENCY} at once, against evalfleet")
    for name, cost in costs.items():
        print(cost.format_line(f"  {name}, {trial_count / cost.wall:.2f} trials/s", costs["evalfleet"].wall))


def measure_warm_start(cli: Cli, image: str, repeats: int) -> float:
    """Return the seconds that one more trial adds to a serial run. A trial's start is only a part of that."""
    files = {
        "task.toml": f'environment.docker_image = "{image}"',
        "instruction.md": "Do nothing.",
        "solution/solve.sh": "",
        "tests/test.sh": "echo 1 >/logs/verifier/reward.txt",
    }
    task = write_files(cli.directory / "empty-task", files)
    _, short, long = (measure_reference(cli, task, count, 1).wall for count in (1, 1, 1 + repeats))
    return (long - short) / repeats


def compare_image_sizes(cli: Cli, registry: ImageRegistry, repeats: int, layer_count: int) -> None:
    """Each added layer has 10,000 files and 100 MB."""
    layers = [
        create_layer({f"app/{layer}/{index // 100}/{index}": "x" * 10_000 for index in range(10_000)})
        for layer in range(layer_count)
    ]
    print("A whole trial with an empty solution and verifier, one at a time")
    for tag, added in {"small": [], "large": layers}.items():
        image = registry.push_image(f"sized:{tag}", [read_debian_layer(), *added], WorkingDir="/app")
        name = f"  Debian and {len(added) * 10_000:,} files ({len(added) * 100:,} MB) in the workdir"
        print(f"{name:<60}{measure_warm_start(cli, image, repeats) * 1000:9.0f} ms", flush=True)


def main() -> None:
    if os.geteuid() != 0:
        sys.exit("this benchmark runs podman as root")
    if OFFLINE not in sys.argv:
        install_python_peer("harbor", "harbor")
        ensure_conda_bin(PODMAN), ensure_conda_bin("docker-compose")
        ensure_debian_layer(), ensure_program("docker-registry", "docker-registry")
        namespaces = "unshare --net --pid --mount-proc --kill-child".split()
        sys.exit(subprocess.call([*namespaces, sys.executable, "-m", "bench.harbor", OFFLINE, *sys.argv[1:]]))
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    is_quick = "--quick" in sys.argv
    with open_local_cli() as cli, ImageRegistry(cli.directory / "registry") as registry:
        cli.env["EVALFLEET_SCRATCH"] = str(cli.directory / "scratch")
        compare_throughput(cli, registry, 2 if is_quick else 50)
        compare_image_sizes(cli, registry, 10 if is_quick else 100, 1 if is_quick else 10)


if __name__ == "__main__":
    main()
