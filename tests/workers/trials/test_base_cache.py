import json
import os
import subprocess
from pathlib import Path

import pytest

import evalfleet
from tests.support.cli import write_files

STAMP = "od -An -N8 -tx8 /dev/urandom | tee -a stamp > ~/stamp"


def write_suite(cli, files=None, **keys):
    task = {"prompt": "go", "setup": STAMP, "cache_setup": True, "include": [{"from": "../../tool"}]} | keys
    write_files(cli.directory, {"tool": "1"})
    defaults = {"t/task.yaml": json.dumps(task), "t/repo/AGENTS.md": "text", "t/verify.sh": "test -s ~/stamp\n"}
    return cli.suite(defaults | (files or {}))


def run_suite(**options):
    """Return the run, and its base's workspace digests."""
    run = evalfleet.run_suite("suite", **{"agent": "noop"} | options)
    assert run.exit_code == 0
    return run, sorted(
        json.loads(path.read_text())["workspace"] for path in Path("store/runs", run.id).glob("bases/t*")
    )


def test_a_second_run_reuses_the_base_and_says_so(anywhere):
    suite = write_suite(anywhere)
    first = anywhere("run", suite, "--agent", "noop", "--json").json
    second = anywhere("run", suite, "--agent", "noop", "--json")
    assert (first["reused_bases"], second.json["reused_bases"]) == ({}, {"t": first["run"]})
    assert "reused a base" in second.err


@pytest.mark.long
def test_reuse_stores_no_blob_and_rebuild_replaces_the_cached_base(api_environment):
    write_suite(api_environment)
    _, bases = run_suite(ablation="full,bare")
    blobs = set(os.listdir("store/blobs"))
    assert run_suite(ablation="full,bare")[1] == bases
    assert set(os.listdir("store/blobs")) == blobs
    rebuilt, new_bases = run_suite(rebuild=True)
    assert not set(new_bases) & set(bases)
    assert rebuilt.results.reused_bases == {}
    assert run_suite()[0].results.reused_bases == {"t": rebuilt.id}


def test_setup_is_not_cached_by_default(api_environment):
    write_suite(api_environment, cache_setup=None)
    assert run_suite()[1] != run_suite()[1]
    assert not os.path.exists("store/bases")


@pytest.mark.parametrize(
    ("keys", "script", "is_reused"),
    [
        ({"prompt": "other"}, "echo true >> suite/t/verify.sh; touch suite/t/repo/AGENTS.md", True),
        ({"setup": f"{STAMP}; true"}, "", False),
        ({"env": {"A": "1"}}, "", False),
        ({"allow_hosts": ["example.org"]}, "", False),
        ({}, "echo >> suite/t/repo/AGENTS.md", False),
        ({}, "chmod +x suite/t/repo/AGENTS.md", False),
        ({}, "mkdir suite/t/repo/empty", False),
        ({}, "echo 2 > tool", False),
        ({}, "echo upgraded >> bin/compiler", False),
        ({}, "rm store/blobs/*", False),
        ({}, "for record in store/bases/*; do rm $record; echo corrupt > $record; done", False),
    ],
)
@pytest.mark.long
def test_only_a_changed_input_or_a_lost_blob_is_a_miss(api_environment, monkeypatch, keys, script, is_reused):
    programs = write_files(api_environment.directory / "bin", {"compiler": "#!/bin/sh\n"})
    monkeypatch.setenv("PATH", f"{programs}:{os.environ['PATH']}")
    write_suite(api_environment)
    _, bases = run_suite()
    write_suite(api_environment, **keys)
    subprocess.run(["sh", "-ec", script], check=True)
    run, new_bases = run_suite()
    assert (new_bases == bases, bool(run.results.reused_bases)) == (is_reused, is_reused)


def test_repo_setup_is_reused_when_only_the_task_changes(api_environment):
    keys = {"repo": "../shared", "repo_setup": STAMP, "setup": "true"}
    write_suite(api_environment, {"shared/file": "1"}, **keys)
    first, bases = run_suite()
    write_suite(api_environment, {"t/repo/new": "1"}, **keys)
    second, new_bases = run_suite()
    assert new_bases != bases
    assert second.results.reused_bases == {"t": first.id}


@pytest.mark.long
def test_similar_files_and_bases_are_stored_once_and_read_back(api_environment):
    shared, files = os.urandom(1 << 20), {}
    for name in "abc":
        task = {"prompt": "go", "setup": "cp shared built", "cache_setup": True}
        files |= {f"{name}/task.yaml": json.dumps(task), f"{name}/repo/shared": shared, f"{name}/repo/own": name}
        files |= {f"{name}/repo/twin": name, f"{name}/verify.sh": f"cmp shared built && grep -q {name} own"}
    api_environment.suite(files)
    run_suite(jobs=3)
    assert sum(path.stat().st_size for path in Path("store/blobs").iterdir()) < 2.2 * len(shared)
    run, _ = run_suite(agent="command", agent_cmd=["sh", "-c", ": > twin"])  # a new cache, which downloads the bases
    run.pull("pulled")
    assert [path.read_bytes() for path in Path("pulled").glob("trials/*/workspace/built")] == [shared] * 3
    bases = [json.loads(path.read_text()) for path in Path("store/runs", run.id).glob("bases/*.json")]
    (whole,) = (base["workspace"] for base in bases if "references" not in base)
    assert [base["references"] for base in bases if "references" in base] == [[whole]] * 2

    Path("store/blobs", whole).unlink()
    assert run_suite(jobs=1)[0].results.passed == 3
