import os
import shutil
import subprocess

from hypothesis import given, settings
from hypothesis import strategies as st

from evalfleet.filesystem.archive import write_archive
from evalfleet.filesystem.patches import iter_patch_lines
from evalfleet.filesystem.trees import walk_tree
from evalfleet.filesystem.workspace import Workspace
from evalfleet.reports.views.workspace_diff import BaseFiles, iter_file_changes
from tests.support.cli import write_files

LARGE_CONTENT = b"x" * (2 << 20)


def test_every_kind_of_change_is_listed_and_generated_files_come_last(tmp_path):
    files = {"edit": "a\nb\n", "run.sh": "ls\n", "old/deep/f": "1\n", "old.txt": "kept\n", "swap": "file\n"}
    base = write_files(tmp_path / "base", files | {"touched": LARGE_CONTENT, "big": LARGE_CONTENT})
    write_archive(walk_tree(base), tmp_path / "base.tar")
    workspace = Workspace(base, tmp_path / "work")
    shutil.rmtree(workspace.root / "old")
    (workspace.root / "swap").unlink()
    edits = {
        "edit": "a\nc\n",
        "swap/inner": "x\n",
        "image": b"\0\1",
        ".git/HEAD": "ref\n",
        "big": LARGE_CONTENT[:-1] + b"y",
    }
    write_files(workspace.root, edits)
    (workspace.root / "run.sh").chmod(0o755)
    (workspace.root / "link").symlink_to("/etc/passwd")
    os.utime(workspace.root / "touched", (1, 1))
    write_archive(workspace.iter_changes(), tmp_path / "change.tar")
    before = BaseFiles(tmp_path / "base.tar")
    changes = list(iter_file_changes(tmp_path / "change.tar", lambda: before))
    assert [(c.path, c.change, c.note, c.added, c.removed) for c in changes] == [
        ("big", "modified", "too large to show, 2,097,152 bytes", 0, 0),
        ("edit", "modified", "", 1, 1),
        ("image", "added", "binary, 2 bytes", 0, 0),
        ("link", "added", "link", 1, 0),
        ("old/deep/f", "deleted", "", 0, 1),
        ("run.sh", "modified", "mode 644 to 755", 0, 0),
        ("swap", "deleted", "", 0, 1),
        ("swap/inner", "added", "", 1, 0),
        (".git/HEAD", "added", "generated, 4 bytes", 0, 0),
    ]
    assert changes[1].patch == "@@ -1,2 +1,2 @@\n a\n-b\n+c"


def apply_with_git(directory, before, after):
    (directory / "f").write_bytes(before)
    patch = "\n".join(["--- a/f", "+++ b/f", *iter_patch_lines(before, after), ""])
    subprocess.run(["git", "apply", "--unidiff-zero", "-"], input=patch.encode(), cwd=directory, check=True)
    return (directory / "f").read_bytes()


_TEXT = st.lists(st.sampled_from([b"a\n", b"b\n", b"\n", b"-- c\r\n", b"d"]), max_size=25).map(b"".join)


@settings(max_examples=60)
@given(_TEXT, _TEXT, _TEXT, _TEXT)
def test_git_apply_reproduces_the_new_file(tmp_path, start, old, new, end):
    if old == new:
        assert list(iter_patch_lines(start + old + end, start + new + end)) == []
    else:
        assert apply_with_git(tmp_path, start + old + end, start + new + end) == start + new + end


def test_long_file_gives_a_short_patch_for_one_edit_and_a_valid_patch_for_a_rewrite(tmp_path):
    lines = [b"%d\n" % index for index in range(50_000)]
    before = b"".join(lines)
    assert len(list(iter_patch_lines(before, before.replace(b"\n25000\n", b"\nnew\n")))) == 9
    assert apply_with_git(tmp_path, before, b"".join(lines[::-1])) == b"".join(lines[::-1])
