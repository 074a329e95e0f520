"""The git history that an agent can read."""

import json
import os
from pathlib import Path

import pytest

from tests.support.repositories import COUNT_LEAKS, CREATE_REPOSITORY, create_task, run_in_trials, run_shell

CREATE_UNREACHABLE_HISTORY = """
git update-ref refs/remotes/origin/main main; git symbolic-ref refs/remotes/origin/HEAD refs/remotes/origin/main
git notes add -m ANSWER HEAD; git tag blob "$(echo ANSWER blob | git hash-object -w --stdin)"
echo ANSWER stash > calc; git stash -q
git gc -q --cruft; for pack in .git/objects/pack/*.pack; do touch "${pack%pack}keep"; done
git commit-graph write --reachable; git multi-pack-index write; git update-server-info
echo ANSWER loose | git hash-object -w --stdin; git fsck --lost-found; git fetch -q . main
git worktree add -q --detach "$HOME/other" main
mkdir .git/rebase-apply; git format-patch -1 main --stdout > .git/rebase-apply/patch
for content in ANSWER large; do
    oid=$(echo $content | sha256sum | cut -c-64); mkdir -p .git/lfs/objects/$content
    echo $content > .git/lfs/objects/$content/$oid
done
printf 'version https://git-lfs.github.com/spec/v1\\noid sha256:%s\\nsize 6\\n' $oid > pointer; git add pointer
echo unstaged > calc; echo untracked > notes; git config my.key value
git replace --graft v1^{} "$(git commit-tree -m ANSWER main^{tree})"
"""


def test_only_head_and_the_index_remain(cli):
    setup = CREATE_REPOSITORY + CREATE_UNREACHABLE_HISTORY
    suite = cli.suite(create_task(setup=setup) | create_task("kept", setup=setup, keep_git_history=True))
    state = """git status -sb; git describe --abbrev=0; git log --format=%s; git for-each-ref --format='%(refname)'
        git fsck; git config my.key; git show :pointer | tail -1; cat .git/lfs/objects/*/*; git worktree list | wc -l"""
    output = run_in_trials(cli, suite, f"{COUNT_LEAKS}; {state}")
    assert output["t"].splitlines() == [
        *("0", "## work", " M calc", "A  pointer", "?? notes", "v1", "Second", "First"),
        *("refs/heads/old", "refs/heads/work", "refs/tags/v1", "value", "size 6", "large", "1"),
    ]
    assert int(output["kept"].split()[0]) > 5
    assert "refs/stash" in output["kept"]


@pytest.mark.parametrize("sandbox", ["bubblewrap", "process"])
def test_each_repository_layout_is_pruned_and_still_works(cli, sandbox):
    upstream = f'(mkdir "$HOME/up"; cd "$HOME/up"; {CREATE_REPOSITORY} git config uploadpack.allowFilter true)\n'
    add_submodule = 'git -c protocol.file.allow=always submodule -q add "$HOME/up"'
    setups = {
        "detached": "git clone -q ~/up r; git -C r checkout -q --detach",
        "shared": "git clone -q --shared ~/up r",
        "sibling": "git clone -q ~/up a; git clone -q --shared a r; git -C a checkout -q v1; git -C a branch -qD work",
        "shallow": 'git clone -q --depth 1 --no-single-branch "file://$HOME/up" r',
        "partial": 'git clone -q --filter=blob:none "file://$HOME/up" r',
        "submodule": f"git init -q; {add_submodule} r; {add_submodule} gone; git rm -qf gone",
        "worktree": "git clone -q --bare ~/up .bare; git -C .bare worktree add -q ../r work",
        "separate": "git clone -q --separate-git-dir ~/git ~/up r",
        "bare": "git clone -q --bare ~/up r",
        "unborn": "git clone -q ~/up r; git -C r checkout -q --orphan new",
    }
    files = {path: text for name in setups for path, text in create_task(name, setup=upstream + setups[name]).items()}
    script = f"""ls -d .git/modules/gone 2>/dev/null; cd r; {COUNT_LEAKS}; git fsck 2>/dev/null || echo corrupt
        git show :calc 2>/dev/null || git show HEAD:calc; git branch --show-current; git log --format=%s 2>/dev/null"""
    cli.env |= {"EVALFLEET_SANDBOX": sandbox}
    output = run_in_trials(cli, cli.suite(files), script)
    assert output == dict.fromkeys(setups, "0\nbroken\nwork\nSecond\nFirst\n") | {
        "detached": "0\nbroken\nSecond\nFirst\n",
        "shallow": "0\nbroken\nwork\nSecond\n",
        "unborn": "0\nbroken\nnew\n",
    }


def test_dependencies_and_tracked_fixtures_keep_their_history(cli):
    setup = f"""{CREATE_REPOSITORY}
        git clone -q --bare . fixture.git; git add fixture.git; mkdir env; touch env/pyvenv.cfg
        git clone -q --mirror . env/src/dep; git clone -q --mirror . node_modules/dep"""
    script = "for path in fixture.git env/src/dep node_modules/dep; do git -C $path show main:calc; done; git diff"
    assert run_in_trials(cli, cli.suite(create_task(setup=setup)), script) == {"t": "ANSWER\n" * 3}


def test_a_shared_repo_is_pruned_once_and_setup_sees_all_commits(cli):
    files = {"suite.yaml": "defaults: {repo: shared, repo_setup: touch built}", "c/repo/extra": ""}
    files |= create_task("a") | create_task("b") | create_task("c") | create_task("kept", keep_git_history=True)
    suite = cli.suite(files | create_task("fixed", setup="git checkout -q v2"))
    run_shell(cli, suite / "shared", CREATE_REPOSITORY)
    output = run_in_trials(cli, suite, "git rev-list --all --count; cat calc")
    assert output == dict.fromkeys("abc", "2\nbroken\n") | {"kept": "3\nbroken\n", "fixed": "3\nANSWER\n"}
    bases = {path.stem: json.loads(path.read_text()) for path in cli.directory.glob("store/runs/*/bases/*.json")}
    [pruned] = [base for name, base in bases.items() if name.endswith(".pruned")]
    assert bases["a"] == bases["b"] == pruned != bases["kept"]


def test_only_setup_reads_the_history_of_includes_and_of_the_suite(cli):
    find_history = 'find "$INCLUDE" ${SUITE:-} -name objects -o -name "*.bundle"'
    setup = "git clone -q --shared $INCLUDE/up.git a; git clone -q -b main $INCLUDE/all.bundle b; rm -rf b"
    keys = {"include": [{"from": "../up.git"}, {"from": "../all.bundle"}], "setup": setup}
    files = create_task(verify=f'test -z "$({find_history})" -a -f "$TASK/repo/calc"', **keys)
    suite = cli.suite(files | create_task("kept", keep_git_history=True, **keys))
    run_shell(cli, suite / "t/repo", f"{CREATE_REPOSITORY} git clone -q --bare . ../../up.git")
    run_shell(cli, suite / "t/repo", "git bundle create -q ../../all.bundle --all")
    output = run_in_trials(cli, suite, f"{find_history} | wc -l; cd a; git rev-list --all --count")
    assert output == {"t": "0\n2\n", "kept": "2\n3\n"}


def test_a_machine_without_git_gives_an_error_only_for_a_base_with_history(cli):
    suite = cli.suite(create_task() | create_task("plain"))
    run_shell(cli, suite / "t/repo", CREATE_REPOSITORY)
    (programs := cli.directory / "bin").mkdir()
    for name in ("sh", "true"):
        (programs / name).symlink_to(Path("/bin", name))
    path = [directory for directory in cli.env["PATH"].split(":") if not os.path.exists(f"{directory}/git")]
    result = cli("run", suite, "--agent", "noop", "--json", env={"PATH": ":".join([str(programs), *path])}, code=3)
    assert (result.json["passed"], result.json["errors"]) == (1, 1)
    assert cli.grades()["t.noop.1"]["step"] == "setup"
