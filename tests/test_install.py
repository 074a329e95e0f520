"""evalfleet as users get it: installed outside the checkout, and run by someone other than root."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest

from scripts.tools import ensure_conda_bin
from tests.support.cli import ROOT
from tests.support.non_root import build_non_root_prefix

UV = Path(sys.executable).with_name("uv")
LAYERS = {"core": "evalfleet", **{name: f"evalfleet/{name}" for name in ("graders", "producer", "reports", "workers")}}
IMPORT_EVERY_MODULE = """
import evalfleet, importlib, pkgutil
for module in pkgutil.walk_packages(evalfleet.__path__, "evalfleet."):
    if not module.name.endswith("__main__") and ".hooks." not in module.name:  # hooks run in a sandbox
        importlib.import_module(module.name)
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the files that .dockerignore admits, like the image's."""
    source = tmp_path_factory.mktemp("source")
    for name in (line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, source)
    subprocess.run([UV, "build", "--quiet", "--wheel", "--python", sys.executable], cwd=source, check=True)
    return next(source.glob("dist/*.whl"))


def run_first_commands(cli, venv, *, bubblewrap):
    """Run a new user's first commands, with only the system's programs on PATH."""
    programs = cli.directory / f"programs-{bubblewrap}"
    programs.mkdir()
    for program in Path("/usr/bin").iterdir():
        if program.name != "bwrap":
            (programs / program.name).symlink_to(program)
    cli.env["PATH"] = f"{ensure_conda_bin('bubblewrap')}:/usr/bin:/bin" if bubblewrap else str(programs)
    cli.env["EVALFLEET_STORE"], suite = f"store-{bubblewrap}", f"suite-{bubblewrap}"
    # The first argument after the prefix is the checkout's own command, which this drops.
    cli.prefix = [
        *build_non_root_prefix(cli.directory, [venv]),
        "sh",
        "-c",
        'shift; exec "$0" "$@"',
        venv / "bin/evalfleet",
    ]

    cli("init", suite)
    cli("calibrate", suite)
    first = cli("run", suite, "--agent", "reference", "--trials", "2", "--json")
    assert first.json["passed"] == first.json["trials"] > 0
    assert ("no sandbox" not in first.err) == bubblewrap
    assert cli("regrade", "latest", "--json").json["passed"] == first.json["passed"]
    report = cli.directory / cli.env["EVALFLEET_STORE"] / "runs" / first.json["run"] / "results.json"
    assert report.stat().st_uid != 0
    address = json.loads(cli.start("view", "--port", "0", "--json").stdout.readline())["url"].split("/")[2]
    with closing(HTTPConnection(address, timeout=60)) as connection:
        connection.request("GET", "/")
        page = connection.getresponse()
        assert page.status == 200 and b"<script" in page.read()


def run_api_examples(cli, venv):
    """Each runs as a script without a `__main__` guard."""
    cli("init", "my-suite")
    outputs = []
    for page in ("README.md", "docs/api.md"):
        (script := cli.directory / "example.py").write_text(
            re.search(r"(?s)```python\n(.*?)```", (ROOT / page).read_text())[1]
        )
        argv = [*build_non_root_prefix(cli.directory, [venv]), venv / "bin/python", script]
        result = subprocess.run(argv, cwd=cli.directory, env=cli.env, capture_output=True, text=True, check=False)
        outputs.append((result.returncode, result.stderr, result.stdout))
    assert outputs[0] == (0, "", "3 1 ['fix-median']\n")
    assert outputs[1][:2] == (0, "")


def exercise_installation(cli, venv, broker):
    """`venv` has no development tools, whose packages would hide an undeclared dependency."""
    subprocess.run([venv / "bin/python", "-I", "-c", IMPORT_EVERY_MODULE], check=True)
    for bubblewrap in (False, True):
        run_first_commands(cli, venv, bubblewrap=bubblewrap)
    run_api_examples(cli, venv)
    cli.env["EVALFLEET_BROKER"] = broker.url
    cli.start("autoscale", "--max", "1")
    assert cli("regrade", "latest", "--json", code=1).json["state"] == "finished"


def test_the_wheel_holds_every_source_file_under_one_name(wheel):
    tracked = subprocess.check_output(["git", "ls-files", *LAYERS], cwd=ROOT, text=True).splitlines()
    expected = {f"{LAYERS[layer]}/{rest}" for layer, _, rest in (path.partition("/") for path in tracked)}
    packaged = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert expected - packaged == set()
    assert {name.partition("/")[0] for name in packaged} == {"evalfleet"}


def test_the_wheel_works_with_only_its_own_dependencies(wheel, cli, broker, tmp_path_factory):
    venv = tmp_path_factory.mktemp("installed") / "venv"
    locked = subprocess.check_output([UV, "export", "--frozen", "--no-emit-project", "--no-hashes"], cwd=ROOT)
    subprocess.run([UV, "venv", "--quiet", "--python", sys.executable, venv], check=True)
    install = [UV, "pip", "install", "--quiet", "--compile-bytecode", "--python", venv, "--constraints", "-", wheel]
    subprocess.run(install, input=locked, cwd=venv, check=True)
    exercise_installation(cli, venv, broker)


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_installs_it_with_the_newest_dependencies(source, wheel, cli, broker):
    if source == "git":
        subprocess.run(["git", "clone", "--quiet", "--bare", "--no-local", ROOT, cli.directory / "git"], check=True)
    requirement = f"git+file://{cli.directory}/git" if source == "git" else shutil.copy(wheel, cli.directory)
    python, venv = ensure_conda_bin("python=3.15") / "python", cli.directory / "venv"
    for command in ([python, "-m", "venv", venv], [venv / "bin/pip", "install", "--quiet", requirement]):
        subprocess.run([*build_non_root_prefix(cli.directory), *command], cwd=cli.directory, env=cli.env, check=True)
    exercise_installation(cli, venv, broker)
