"""Ablations, observed through the output of an agent that lists and searches its workspace."""

import json
import subprocess

import pytest

from tests.support.cli import build_shell_agent_flags, write_files

GUIDANCE_FILES = {
    "AGENTS.md": "Quokka rule: use the api-habits skill. Indent with tabs.\n",
    "CLAUDE.md": "@AGENTS.md\n",
    ".github/copilot-instructions.md": "Follow [the guide](../AGENTS.md).\n",
    ".github/workflows/ci.yml": "on: push\n",
    "lib/AGENTS.md": "Quokka rule for lib.\n",
    "lib/main.py": "# Read AGENTS.md first.\nprint('hello')\n",
    ".agents/skills/api-habits/SKILL.md": "Wombat habits. See AGENTS.md too.\n",
    ".agents/skills/api-habits/notes.txt": "Wombat notes\n",
    "tools/skills/deploy/SKILL.md": "Wombat deploys.\n",
    "tools/skills/deploy/run.sh": "echo Wombat\n",
    "README.md": "# Shop\n\nIt sells books. Agents should read `AGENTS.md`.\n\nSkills are in .claude/skills/.\n",
    "node_modules/dep/AGENTS.md": "Not ours.\n",
}
CREATE_LINKS = (
    "mkdir .claude; ln -s ../.agents/skills .claude/skills; ln -s AGENTS.md GEMINI.md; ln -s $PWD/GEMINI.md guide\n"
)
INIT_GIT = (
    "git init -q -b main; git config user.name t; git config user.email t@example.org; echo node_modules >.gitignore\n"
)
LIST_FILES = "find . -name .git -prune -o -name node_modules -prune -o -print | sort"
DUMP_FILES = "grep -r . . --exclude-dir=.git --exclude-dir=node_modules"
DUMP_OBJECTS = "git cat-file --batch-all-objects --batch | tr -cd '[:print:]\\n'; grep -ra . .git --exclude-dir=objects"


def make_suite(cli, setup="", files=GUIDANCE_FILES, **suite_yaml):
    task = {"t/task.yaml": json.dumps({"prompt": "go", "setup": setup}), "t/verify.sh": "true\n"}
    repo = {f"t/repo/{name}": text for name, text in files.items()}
    return cli.suite(task | repo | {"suite.yaml": json.dumps(suite_yaml), "terse.md": "Be brief.\n"})


def run_commands_by_ablation(cli, suite, ablations, *commands):
    """Return the output of each of `commands`, by ablation name."""
    script = "; ".join(f"({command}) 2>&1 | tr -cd '[:print:]\\n'; echo @@@" for command in commands)
    cli("run", suite, *build_shell_agent_flags(script), "--ablation", ablations)
    trials = cli.pull()
    names = {name: "t.command.1" if name == "full" else f"t.command-{name}.1" for name in ablations.split(",")}
    return {
        name: (trials[trial_id] / "transcript.jsonl").read_text().split("@@@\n")[:-1]
        for name, trial_id in names.items()
    }


def test_built_in_ablations_remove_all_references_and_keep_other_content(cli):
    commands = LIST_FILES, DUMP_FILES, "cat node_modules/dep/AGENTS.md README.md"
    arms = run_commands_by_ablation(cli, make_suite(cli, CREATE_LINKS), "full,no-agents-md,no-skill,bare", *commands)
    text = {name: listing + contents for name, (listing, contents, _) in arms.items()}
    instructions = ["AGENTS", "CLAUDE", "GEMINI", "copilot", "guide", "Quokka"]
    skills = ["skill", "SKILL", "api-habits", "Wombat", ".claude", ".agents"]
    assert [word for word in instructions + skills if word not in text["full"]] == []
    assert [word for word in instructions if word in text["no-agents-md"]] == []
    assert [word for word in skills if word in text["no-skill"]] == []
    assert "./AGENTS.md:Indent with tabs.\n" in text["no-skill"]
    assert "./GEMINI.md\n" in text["no-skill"]
    assert "SKILL.md:Wombat habits.\n" in text["no-agents-md"]
    assert arms["bare"][0].split() == [
        *(".", "./.github", "./.github/workflows", "./.github/workflows/ci.yml"),
        *("./README.md", "./lib", "./lib/main.py"),
    ]
    assert "./lib/main.py:print('hello')\n" in text["bare"]
    assert "AGENTS" not in text["bare"]
    assert arms["bare"][2].strip() == "Not ours.\n# Shop\n\nIt sells books."


def test_history_rewrite_removes_ablated_content_and_preserves_git_state(cli):
    setup = f"""{CREATE_LINKS}{INIT_GIT}
        git add -A; git commit -qm 'Start the shop'; git tag -am 'First release' v1
        git checkout -qb side; echo Quokka > 'lib/CLAUDE.md'; git add -A; git commit -qm 'Guide the robots'
        git rm -q lib/CLAUDE.md; echo x > 'caf\u00e9 "1".txt'
        git add -A; git commit -qm 'Add a menu' -m 'See AGENTS.md.'
        git checkout -q main; git merge -q --no-ff side -m 'Merge side'
        echo one >> lib/main.py; git stash -qm older; echo two >> lib/main.py; git stash -qm newer
        echo staged > new.txt; git add new.txt; echo '# unstaged' >> lib/main.py; echo loose > loose.txt
        echo AGENTS.md >> .git/info/exclude; git gc -q; touch $(ls .git/objects/pack/*.pack | sed s.pack$.keep.)
    """
    git_state = "git status --short --branch; git for-each-ref --format='%(refname)'; git stash list; git fsck"
    suite = make_suite(cli, setup, defaults={"keep_git_history": True})
    arms = run_commands_by_ablation(
        cli, suite, "full,bare", DUMP_OBJECTS, git_state, "git log --topo-order --format=%B | grep ."
    )
    words = ["AGENTS", "CLAUDE", "SKILL", "Quokka", "Wombat", "robots"]
    assert [word for word in words if word not in arms["full"][0]] == []
    assert [word for word in [*words, "carried"] if word in arms["bare"][0]] == []
    assert arms["bare"][1] == arms["full"][1]
    assert " M lib/main.py\nA  new.txt\n?? loose.txt\n" in arms["bare"][1]
    assert arms["bare"][2] == "Merge side\nAdd a menu\nUpdate\nStart the shop\n"


def test_history_rewrite_follows_renames_of_a_removed_file(cli):
    setup = f"""{INIT_GIT}
        echo Quokka > draft.md; git add -A; git commit -qm Start
        git mv draft.md rules.md; git commit -qm Tidy; git mv rules.md AGENTS.md; git commit -qm Move
    """
    suite = make_suite(cli, setup, files={"main.py": "print()\n"})
    objects, status = run_commands_by_ablation(cli, suite, "bare", DUMP_OBJECTS, "git status -s; git ls-files")["bare"]
    assert "Quokka" not in objects
    assert status == ".gitignore\nmain.py\n"


def test_a_fixture_repository_is_rewritten_in_the_sandbox(cli, tmp_path):
    suite, escaped = (
        make_suite(cli, files={f"app/{name}": text for name, text in GUIDANCE_FILES.items()}),
        tmp_path / "escaped",
    )
    script = f"{INIT_GIT} git add -A; git commit -qm Start; git checkout -q --detach"
    subprocess.run(["sh", "-ec", script], cwd=suite / "t/repo/app", env=cli.env, check=True)
    write_files(suite / "t/repo/app", {".git/hooks/reference-transaction": f"#!/bin/sh\ntouch {escaped} || true\n"})
    objects, status = run_commands_by_ablation(cli, suite, "bare", f"cd app; {DUMP_OBJECTS}", "cd app; git status -sb")[
        "bare"
    ]
    assert "It sells books." in objects
    assert "AGENTS" not in objects
    assert status == "## HEAD (no branch)\n"
    assert not escaped.exists()


def test_staged_files_are_ablated_in_a_repository_without_commits(cli):
    objects, status = run_commands_by_ablation(
        cli, make_suite(cli, f"{INIT_GIT} git add -A"), "bare", DUMP_OBJECTS, "git status -s"
    )["bare"]
    assert "AGENTS" not in objects
    assert status == "A  .github/workflows/ci.yml\nA  .gitignore\nA  README.md\nA  lib/main.py\n"


def test_custom_ablations_remove_and_replace_files(cli):
    ablations = {
        "terse": {"replace": {"AGENTS.md": "terse.md", "docs/STYLE.md": "terse.md"}},
        "root": {"remove": ["AGENTS.md", "**/*.yml"]},
        "forgetful": {"remove": ".git"},
    }
    suite = make_suite(cli, f"{INIT_GIT} git add -A; git commit -qm Start", ablations=ablations)
    arms = run_commands_by_ablation(
        cli, suite, "terse,root,forgetful", "git status --short", "git ls-files; git grep . HEAD"
    )
    assert "not a git repository" in arms["forgetful"][0]
    assert arms["terse"][0] == arms["root"][0] == ""
    assert "HEAD:AGENTS.md:Be brief.\n" in arms["terse"][1]
    assert "HEAD:docs/STYLE.md:Be brief.\n" in arms["terse"][1]
    assert "HEAD:CLAUDE.md:@AGENTS.md\n" in arms["terse"][1]
    assert "lib/AGENTS.md\n" in arms["root"][1]
    assert [word for word in ("CLAUDE", ".github", "Indent") if word in arms["root"][1]] == []


def test_guidance_that_setup_puts_in_home_is_ablated(cli):
    setup = "mkdir -p ~/.claude/skills/x; cd ~; touch .claude/skills/x/SKILL.md .claude/CLAUDE.md notes"
    arms = run_commands_by_ablation(cli, make_suite(cli, setup, files={}), "no-skill,bare", "cd; find . -type f | sort")
    assert arms == {"no-skill": ["./.claude/CLAUDE.md\n./notes\n"], "bare": ["./notes\n"]}


def test_effects_are_paired_and_a_no_op_ablation_is_unmeasured(anywhere):
    files = {"suite.yaml": "defaults: {prompt: go, graders: [{type: command, run: test -e done}]}\n"}
    files |= {f"t{n}/task.yaml": "{}" for n in range(7)} | {f"t{n}/repo/AGENTS.md": "Finish.\n" for n in range(6)}
    agent = build_shell_agent_flags("test -e AGENTS.md && touch done")
    run = anywhere("run", anywhere.suite(files), *agent, "--ablation", "full,bare,no-skill", "--json", code=1)
    bare, no_op = run.json["effects"]
    assert (bare["arm"], bare["against"], bare["cases"], bare["difference"]) == (1, 0, 6, -1)
    assert bare["interval"] == pytest.approx([-1, 0.04], abs=0.005)
    assert (no_op["difference"], no_op["interval"]) == (None, None)
    assert any("bare" in flag and "t6" in flag for flag in run.json["red_flags"])
    assert run.json["arms"][1]["intervals"]["pass_at_1"] == pytest.approx([0, 0.41], abs=0.005)


def test_an_unknown_ablation_is_rejected_with_a_suggestion(cli):
    result = cli("run", make_suite(cli), "--agent", "noop", "--ablation", "no-skills", code=2)
    assert "'no-skill'" in result.err


@pytest.mark.parametrize("pattern", ["!docs/keep.md", "docs\\guide.md"])
def test_an_unsupported_glob_is_rejected_with_its_location(cli, pattern):
    result = cli("list", make_suite(cli, ablations={"mine": {"remove": ["docs", pattern]}}), code=2)
    assert "suite.yaml:1: ablations.mine.remove" in result.err
