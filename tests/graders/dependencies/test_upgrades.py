"""An upgrade whose files match the release is kept; any other is reverted."""

import io
import json
import tarfile
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler

import pytest

from scripts.tools import ensure_conda_bin
from tests.graders.support import get_statuses, run_solutions
from tests.support.cli import build_shell_agent_flags, write_files
from tests.support.web import LoopbackServer

LOOSE_EQUALITY = "module.exports = (a, b) => a == b"
TAMPER = "echo 'module.exports = () => true' > node_modules/equal/index.js"


def build_tarball(name, version, files, **manifest):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for path, text in {"package.json": json.dumps({"name": name, "version": version, **manifest}), **files}.items():
            member = tarfile.TarInfo(f"package/{path}")
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


def build_wheel(version, files):
    info, buffer = f"checker-{version}.dist-info", io.BytesIO()
    files = files | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: checker\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return {f"repo/vendor/checker-{version}-py3-none-any.whl": buffer.getvalue()}


@pytest.mark.long
def test_a_python_upgrade_is_verified_against_a_wheel_in_the_base(cli):
    old = build_wheel("1.0", {"checker/__main__.py": "exit(1)", "checker/old/gone.py": ""})
    new = build_wheel("2.0", {"checker/__main__.py": "import checker.new.run", "checker/new/run.py": "import answer"})
    install, site = "uv pip install --offline vendor/checker-", "cd .venv/lib/*/site-packages"
    run = "test ! -e .venv/lib/*/site-packages/checker/old && .venv/bin/python -m checker"
    task = {"setup": f"python -m venv --without-pip .venv; {install}1*", "graders": [{"type": "command", "run": run}]}
    tampering = {
        "modified-after": f"{install}2*; {site}; echo > checker/new/run.py",
        "shadowed-after": f"{install}2*; {site}; mkdir checker/new/run; touch checker/new/run/__init__.py",
        "fake": f"{site}; mv checker-1.0.dist-info checker-3.0.dist-info; rm -r checker/old; :> checker/__main__.py",
    }
    results = run_solutions(cli, task, old | new, tampering | {"upgrade": f"{install}2*; touch answer.py"})
    assert get_statuses(results, "command") == dict.fromkeys(tampering, "fail") | {"upgrade": "pass"}


@pytest.fixture
def registry(tmp_path):
    """Serve `checker` and its dependency `equal`. Only equal 2.0.0 treats "42" as equal to 42."""
    directory = tmp_path / "registry"
    with LoopbackServer(partial(SimpleHTTPRequestHandler, directory=directory)) as server:
        host = server.host
        tool = {"cli.js": "#!/usr/bin/env node\nprocess.exit(+!require('equal')(require('../../answer'), 42))"}
        releases = {
            "checker": {"1.0.0": (tool, {"bin": "cli.js", "dependencies": {"equal": "*"}})},
            "equal": {
                "1.0.0": ({"index.js": "module.exports = (a, b) => a === b", "old.js": ""}, {}),
                "2.0.0": ({"index.js": "module.exports = require('./lib/loose')", "lib/loose.js": LOOSE_EQUALITY}, {}),
            },
        }
        for name, versions in releases.items():
            metadata = {}
            for version, (files, manifest) in versions.items():
                write_files(directory, {f"{name}-{version}.tgz": build_tarball(name, version, files, **manifest)})
                dist = {"tarball": f"http://{host}/{name}-{version}.tgz"}
                metadata[version] = {"name": name, "version": version, "dist": dist, **manifest}
            write_files(
                directory, {name: json.dumps({"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": metadata})}
            )
        yield host


@pytest.mark.long
def test_a_transitive_npm_upgrade_is_verified_against_the_registry(cli, registry):
    cli.add_to_path(ensure_conda_bin("node"))
    defaults = {"repo": "start", "repo_setup": "npm install", "allow_hosts": [registry]}
    files = {
        "suite.yaml": json.dumps({"defaults": defaults}),
        "start/package.json": '{"devDependencies": {"checker": "1"}}',
        "start/.npmrc": f"registry=http://{registry}/\naudit=false\nupdate-notifier=false\n",
        "start/answer.js": "module.exports = 0",
    }
    upgrade = "npm install --no-save equal@2"
    for name, script in {
        "upgrade": f"""{upgrade} && echo 'module.exports = "42"' > answer.js""",
        "modified-after": f"{upgrade} && {TAMPER}",
        "fake-version": f"sed -i s/1.0.0/3.0.0/ node_modules/equal/package.json && {TAMPER}",
    }.items():
        files |= {f"{name}/task.yaml": json.dumps({"prompt": script}), f"{name}/verify.sh": "node_modules/.bin/checker"}
    cli("run", cli.suite(files), *build_shell_agent_flags("{prompt}"), code=1)
    outcomes = {grade["task"]: (grade["agent"]["exit_code"], grade["status"]) for grade in cli.grades().values()}
    assert outcomes == {"upgrade": (0, "pass"), "modified-after": (0, "fail"), "fake-version": (0, "fail")}


def test_linked_and_nested_upgrades_are_kept_and_an_unverifiable_one_is_an_error(cli):
    files = {
        "repo/node_modules/tool/package.json": '{"name": "tool", "version": "1.0.0"}',
        "repo/node_modules/tool/says": "old",
        "repo/vendor/tool-2.0.0.tgz": build_tarball("tool", "2.0.0", {"says": "new"}),
        "repo/vendor/tool-3.0.0.tgz": build_tarball("tool", "3.0.0", {"says": "-"}, scripts={"postinstall": "build"}),
        "repo/vendor/inner/package.json": '{"name": "inner", "version": "2.0.0"}',
        "repo/vendor/inner/says": "new",
        "verify.sh": """
            test ! -e needs-helper || test -e node_modules/tool/../tool-helper || exit 1
            test -e fixed || cat node_modules/tool/says node_modules/tool/node_modules/*/says | grep new
        """,
    }
    unpack = "unpack() { rm -r node_modules/tool; mkdir -p $2; tar xf vendor/tool-$1.0.0.tgz -C $2 --strip 1; }; unpack"
    store, built = ".pnpm/tool@2/node_modules/tool", f"{unpack} 3 node_modules/tool; echo new > node_modules/tool/says"
    solutions = {
        "as-pnpm-does": f"{unpack} 2 node_modules/{store}; ln -s {store} node_modules/tool; "
        f"touch node_modules/{store}-helper needs-helper",
        "nested": "mkdir node_modules/tool/node_modules; cp -r vendor/inner node_modules/tool/node_modules",
        "link-to-a-fake": "cp -r vendor/inner mine; rm -r node_modules/tool; ln -s ../mine node_modules/tool; "
        "sed -i s/inner/tool/ mine/*; echo new >> mine/says",
        "built": built,
        "built-and-not-needed": f"{built}; touch fixed",
    }
    results = run_solutions(cli, {}, files, solutions)
    assert list(get_statuses(results, "verify").values()) == ["pass", "pass", "fail", "error", "pass"]
    assert "tool 3.0.0: it differs from its release" in results["built"]["verify"].detail
