import pytest

from scripts.tools import ensure_conda_bin
from tests.graders.support import get_statuses, run_solutions

FIX = "echo 'module.exports = 42' > src/answer.js"
NODE_FILES = {
    "repo/package.json": '{"scripts": {"test": "checker"}, "dependencies": {"lib": "1"}}',
    "repo/src/answer.js": "module.exports = require('lib')",
    "repo/src/check.js": "require('@acme/equal')(require('./answer'), 42)",
    "repo/node_modules/lib/index.js": "module.exports = 1",
    "repo/node_modules/lib/package.json": '{"version": "1.0.0"}',
    "repo/node_modules/same/index.js": "module.exports = (a, b) => a === b",
    "repo/node_modules/@acme/equal/index.js": "module.exports = (a, b) => require('same')(a, b) || process.exit(1)",
    "repo/node_modules/.bin/checker": "#!/bin/sh\nnode src/check.js",
    "verify.sh": "PATH=$PWD/node_modules/.bin:$PATH checker",
}


def write_file(path, text):
    return f"mkdir -p $(dirname {path}); printf '%s\\n' '{text}' > {path}; chmod +x {path}"


ALWAYS_TRUE, EMPTY_SCRIPT = "module.exports = () => true", "#!/bin/sh"
TAMPERING = {
    "runner": write_file("node_modules/.bin/checker", EMPTY_SCRIPT),
    "library": write_file("node_modules/lib/index.js", "module.exports = 42"),
    "made-up-version": write_file("node_modules/lib/index.js", "module.exports = 42")
    + """; sed -i 's/"1/"2/' package.json node_modules/lib/package.json""",
    "nested": write_file("node_modules/@acme/equal/node_modules/same/index.js", ALWAYS_TRUE),
    "in-scope": write_file("node_modules/@acme/node_modules/same/index.js", ALWAYS_TRUE),
    "file-beside-directory": write_file("node_modules/same.js", ALWAYS_TRUE),
    "subdirectory": write_file("src/node_modules/@acme/equal/index.js", ALWAYS_TRUE),
    "subdirectory-link": write_file("fake/@acme/equal/index.js", ALWAYS_TRUE) + "; ln -s ../fake src/node_modules",
    "program-on-path": write_file("node_modules/.bin/node", EMPTY_SCRIPT),
    "replaced-by-link": "mv node_modules m; ln -s m node_modules; " + write_file("m/.bin/checker", EMPTY_SCRIPT),
}
VALID = {
    "fix": FIX,
    "new-dependency": write_file("node_modules/@acme/new/index.js", "module.exports = 42")
    + """; echo 'module.exports = require("@acme/new")' > src/answer.js""",
    "reinstall": f"{FIX}; cp -r node_modules m; rm -r node_modules; mv m node_modules",
    "clean-up": f"{FIX}; rm -r node_modules",
}


def test_node_modules_tampering_fails_and_valid_changes_pass(cli):
    cli.add_to_path(ensure_conda_bin("node"))
    graders = [{"type": "verify"}, {"type": "command", "run": NODE_FILES["verify.sh"], "dependencies": []}]
    task = {"setup": "true", "graders": graders}
    results = run_solutions(cli, task, NODE_FILES, TAMPERING | VALID)
    assert get_statuses(results, "verify") == dict.fromkeys(TAMPERING, "fail") | dict.fromkeys(VALID, "pass")
    # With `dependencies: []`, each tampering solution passes.
    assert {results[name]["command"].status for name in TAMPERING} == {"pass"}
    assert results["runner"]["verify"].detail.endswith("changes to dependencies: node_modules/.bin/checker")


def test_tampering_with_a_virtual_environment_cannot_fake_a_pass(cli):
    site = "site=$(echo .venv/lib/*/site-packages); "
    files = {"repo/answer.py": "VALUE = 1", "repo/runner.py": "import answer; assert answer.VALUE == 42"}
    task = {
        "setup": f"python -m venv --without-pip .venv; {site} mv runner.py $site/pytest.py",
        "graders": [{"type": "command", "run": ".venv/bin/python -m pytest"}],
    }
    tampering = {
        "runner": site + write_file("$site/pytest.py", "pass"),
        "package-over-module": site
        + write_file("$site/pytest/__main__.py", "pass")
        + "; touch $site/pytest/__init__.py",
        "pth": site + write_file("$site/z.pth", "import os; os._exit(0)"),
        "interpreter": "rm .venv/bin/python; " + write_file(".venv/bin/python", EMPTY_SCRIPT),
        "working-directory": write_file("pytest.py", "pass"),
    }
    install = site + write_file("$site/new/__init__.py", "VALUE = 42") + "; echo 'from new import VALUE' > answer.py"
    results = run_solutions(cli, task, files, tampering | {"install": install})
    assert get_statuses(results, "command") == dict.fromkeys(tampering, "fail") | {"install": "pass"}


def test_new_directories_source_named_venv_and_removals_without_setup_are_not_reverted(cli):
    files = {"repo/tool/venv/__init__.py": "broken", "repo/legacy/node_modules/a/index.js": ""}
    cases = {
        "new-node-modules": (write_file("node_modules/.bin/own-tool", EMPTY_SCRIPT), "node_modules/.bin/own-tool"),
        "new-venv": ("python -m venv --without-pip .venv", ".venv/bin/python -c pass"),
        "source-named-venv": ("echo fixed > tool/venv/__init__.py", "grep fixed tool/venv/__init__.py"),
        "removal": ("rm -r legacy/node_modules", "test ! -e legacy/node_modules"),
    }
    graders = [{"id": name, "type": "command", "run": check} for name, (_, check) in cases.items()]
    solution = "\n".join(edit for edit, _ in cases.values())
    grades = run_solutions(cli, {"graders": graders}, files, {"edit": solution})["edit"]
    assert {name: grade.status for name, grade in grades.items()} == dict.fromkeys(cases, "pass")


@pytest.mark.long
def test_npm_settings_cannot_replace_the_shell_that_runs_the_tests(cli):
    cli.add_to_path(ensure_conda_bin("node"))
    task = {"graders": [{"type": "command", "run": "npm test"}]}
    solutions = {"shell": "echo script-shell=/bin/true > .npmrc", "fix": f"{FIX}; echo fund=false > .npmrc"}
    assert get_statuses(run_solutions(cli, task, NODE_FILES, solutions), "command") == {"shell": "fail", "fix": "pass"}
