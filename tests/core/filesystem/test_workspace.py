import json
import os
import stat
import subprocess
import sys
import tempfile
from compression import zstd
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from evalfleet.errors import StoreError
from evalfleet.filesystem.archive import read_archive, write_archive
from evalfleet.filesystem.scratch import open_session_directory
from evalfleet.filesystem.trees import Entry, extract_entries, remove_path, walk_tree
from evalfleet.filesystem.workspace import apply_change_to_listing, get_listing
from evalfleet.sandbox.base import Command, SandboxSpec, TruncatingBuffer
from evalfleet.sandbox.selection import open_sandbox_backend
from evalfleet.settings import Settings
from scripts.tools import ensure_conda_bin
from tests.support.non_root import build_non_root_prefix

# Runs in the sandbox: applies edits, then prints the workspace as that sandbox sees it.
EDITOR_SCRIPT = """
import json, os, mmap, shutil, socket, stat, sys

def remove_path(path):
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)

for action, path, value in json.load(open(sys.argv[1])):
    parts = path.split("/")
    for depth in range(1, len(parts)):
        parent = "/".join(parts[:depth])
        if os.path.islink(parent) or not os.path.isdir(parent):
            remove_path(parent)
            os.mkdir(parent)
    if action == "map":
        if os.path.isfile(path) and not os.path.islink(path) and os.path.getsize(path) and os.access(path, 6):
            with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
                mapped[0] ^= 1
        continue
    if action in ("mode", "overwrite"):
        if os.path.isfile(path) and not os.path.islink(path):
            old = os.stat(path)
            os.chmod(path, 0o600)
            if action == "overwrite":
                open(path, "r+b").write(b"!")
            os.chmod(path, value if action == "mode" else old.st_mode)
            os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
        elif os.path.isdir(path) and not os.path.islink(path) and action == "mode":
            os.chmod(path, value | 0o700)
        continue
    if action in ("rename", "hard link"):
        is_real = os.path.realpath(os.path.dirname(value) or ".") == os.path.abspath(os.path.dirname(value))
        if is_real and not (path + "/").startswith(value + "/") and not value.startswith(path + "/"):
            if os.path.lexists(value) and (action == "rename" or stat.S_ISREG(os.lstat(value).st_mode)):
                remove_path(path)
                (os.rename if action == "rename" else os.link)(value, path)
        continue
    remove_path(path)
    if action == "socket":
        listener = socket.socket(socket.AF_UNIX)
        listener.bind("socket")
        os.rename("socket", path)
    elif action == "file":
        open(path, "wb").write(bytes.fromhex(value))
    elif action == "mkdir":
        os.mkdir(path)
    elif action == "link":
        os.symlink(value, path)
    elif action == "fifo":
        os.mkfifo(path)

states = {}
for directory, directories, files in os.walk("."):
    for name in directories + files:
        path = os.path.join(directory, name)[2:]
        mode = os.lstat(path).st_mode
        if stat.S_ISREG(mode):
            os.chmod(path, mode | 0o400) if not mode & 0o400 else None
            states[path] = [mode, open(path, "rb").read().hex(), os.lstat(path).st_nlink]
            os.chmod(path, mode) if not mode & 0o400 else None
        elif not stat.S_ISSOCK(mode) or sys.argv[2:]:
            states[path] = [mode, os.readlink(path) if stat.S_ISLNK(mode) else ""]
print(json.dumps(states))
"""

names = st.sampled_from(["a", "a", "b", "b", "a.b", ".wh.a", "-r f", "line\nbreak", "é", "\udcff", "x" * 120])
paths = st.lists(names, min_size=1, max_size=3).map("/".join)
edits = st.lists(
    st.one_of(
        st.tuples(st.just("file"), paths, st.binary(max_size=600).map(bytes.hex)),
        st.tuples(st.sampled_from(["mkdir", "delete", "fifo", "overwrite", "socket", "map"]), paths, st.none()),
        st.tuples(st.sampled_from(["rename", "hard link"]), paths, paths),
        st.tuples(st.just("link"), paths, st.sampled_from(["/etc", "..", "a", "gone/" * 30])),
        st.tuples(st.just("mode"), paths, st.sampled_from([0o755, 0o444, 0o640, 0o000, 0o1777])),
    ),
    max_size=8,
)


@pytest.fixture(scope="module", params=["disk", "tmpfs"])
def backend(request, tmp_path_factory):
    parent = Path("/dev/shm") if request.param == "tmpfs" else tmp_path_factory.mktemp("disk")
    with pytest.MonkeyPatch.context() as patch, open_session_directory(parent) as scratch:
        patch.setenv("PATH", f"{ensure_conda_bin('bubblewrap')}:{Path(sys.executable).parent}:/usr/bin:/bin")
        with open_sandbox_backend(Settings(sandbox="bubblewrap"), scratch) as opened:
            yield opened


def apply_edits(sandbox, steps, list_sockets=False):
    (sandbox.spec.scratch / "steps").write_text(json.dumps(steps))
    stdout, stderr = bytearray(), TruncatingBuffer()
    argv = [
        "python3",
        "-ISc",
        EDITOR_SCRIPT,
        sandbox.mount_path(sandbox.spec.scratch / "steps", "/run/steps"),
        *["sockets"] * list_sockets,
    ]
    assert sandbox.run(Command(argv, 60, stdout.extend, stderr)).code == 0, str(stderr)
    return json.loads(stdout)


def describe_entries(entries):
    kinds = {"file": stat.S_IFREG, "directory": stat.S_IFDIR, "link": stat.S_IFLNK, "fifo": stat.S_IFIFO}
    return {
        entry.path: [kinds[entry.kind] | entry.mode, entry.read().hex() if entry.kind == "file" else entry.target]
        for entry in entries
    }


@settings(max_examples=10)
@given(start=edits, change=edits)
@example(start=[("file", "a/b/a", "00"), ("file", "a/a", "")], change=[("mkdir", "a", None), ("mkdir", "a/b", None)])
@example(start=[("file", "a/b", "00")], change=[("link", "a", "/etc")])
@example(start=[("link", "a", "/etc")], change=[("file", "a/b", "01")])
@example(start=[("file", "a", "0000")], change=[("overwrite", "a", None)])
@example(start=[("file", "a", "0000")], change=[("map", "a", None)])
@example(start=[("file", "a/a", "00"), ("hard link", "b/b", "a/a")], change=[("rename", "a.b", "a")])
@example(start=[("file", "a", "00"), ("hard link", "b", "a")], change=[("delete", "a", None)])
@example(start=[("file", "a", "00")], change=[("hard link", "b", "a"), ("mode", "b", 0)])
@example(start=[("file", "a/b", "00")], change=[("socket", "a", None), ("socket", "b", None)])
def test_any_change_round_trips_and_does_not_leak_into_the_next_trial(backend, start, change):
    root = Path(tempfile.mkdtemp(dir=backend.scratch))

    def create_sandbox(base):
        return backend.create_sandbox(SandboxSpec(Path(tempfile.mkdtemp(dir=root)), base))

    builder = create_sandbox(None)
    apply_edits(builder, start)
    base = builder.workspace.root
    list(walk_tree(base, unlock=True))
    agent = create_sandbox(base)
    original = apply_edits(agent, [], list_sockets=True)
    expected = apply_edits(agent, change)
    write_archive(agent.workspace.iter_changes(), root / "change")
    inode = agent.workspace.root.stat().st_ino
    agent.release()

    grader = create_sandbox(base)
    assert grader.workspace.root.stat().st_ino == inode
    assert list(grader.workspace.iter_changes()) == []
    grader.workspace.apply_entries(read_archive(root / "change"))
    assert apply_edits(grader, []) == expected
    grader.release()
    assert apply_edits(create_sandbox(base), [], list_sockets=True) == original

    (root / "pulled").mkdir()
    extract_entries(walk_tree(base), root / "pulled")
    extract_entries(read_archive(root / "change"), root / "pulled")
    assert describe_entries(walk_tree(root / "pulled", unlock=True)) == {
        path: state[:2] for path, state in expected.items()
    }
    assert apply_change_to_listing(get_listing(base), read_archive(root / "change")).keys() == expected.keys()
    remove_path(root)


def test_unusual_workspaces_are_graded_regraded_and_pulled_unchanged(cli):
    cases = {
        "rename": ('python3 -c \'import os; os.rename("src", "lib")\'', "test -f lib/a/b -a ! -e src"),
        "git-mv": ("git init -q; git add src; git mv src lib", "test -f lib/a/b -a ! -e src"),
        "grader-renames": ("true", 'python3 -c \'import os; os.rename("src", "lib")\''),
        "sparse": (
            "truncate -s 1T big; echo x | dd of=big bs=1 seek=5G conv=notrunc; truncate -s 2G empty",
            'test "$(stat -c %s big) $(dd if=big bs=1 skip=5G count=1)" = "1099511627776 x" -a -s empty',
        ),
        "hard-links": (
            "head -c 3M /dev/urandom > x; for n in $(seq 40); do ln x y$n; done; ln src/a/b c",
            "test x -ef y1 -a x -ef y40 -a c -ef src/a/b -a $(stat -c %s y7) = 3145728",
        ),
        "root-mode": ("chmod 550 .", "test $(stat -c %a .) = 550 -a -f check"),
        "root-locked": ("chmod 0 .", "test -f src/a/b"),
        "mtime": (
            "touch -d @9223372036854775807 late || touch -d @99999999999 late; touch -d @-99999 early",
            "ls late",
        ),
    }
    files = {}
    for name, (solution, check) in cases.items():
        task = {"task.yaml": "prompt: p", "repo/src/a/b": "", "hidden/check": "", "verify.sh": check}
        files |= {f"{name}/{path}": text for path, text in (task | {"solutions/reference.sh": solution}).items()}
    limits = {"EVALFLEET_MAX_CHANGE": "10MiB", "EVALFLEET_MAX_DISK": "20MiB", "KEY": "0123456789abcdef"}
    cli.prefix = build_non_root_prefix(cli.suite(files).parent)
    cli("run", "suite", "--agent", "reference", env=limits)
    cli("regrade", "latest", env=limits)
    pulled = cli.pull()
    assert len(pulled) == len(cases)
    assert (pulled["hard-links.reference.1"] / "workspace/x").stat().st_nlink == 41
    assert (pulled["sparse.reference.1"] / "workspace/big").stat().st_blocks < 1000


def test_an_extreme_mtime_is_restored_as_the_nearest_valid_one(tmp_path):
    write_archive([Entry("late", "fifo", mtime=float(2**63 - 1))], tmp_path / "archive")
    extract_entries(read_archive(tmp_path / "archive"), tmp_path)
    assert (tmp_path / "late").stat().st_mtime > 2**31 - 2


def test_gnu_tar_reads_sparse_files_and_a_hard_link_extracts_without_its_first_path(tmp_path):
    for name in ("source", "by-tar", "by-us"):
        (tmp_path / name).mkdir()
    with open(tmp_path / "source/a", "wb") as file:
        for offset in range(1 << 20, 20 << 20, 3 << 20):
            file.seek(offset)
            file.write(b"data")
    os.link(tmp_path / "source/a", tmp_path / "source/b")
    write_archive(walk_tree(tmp_path / "source"), tmp_path / "archive")
    uncompressed = zstd.decompress((tmp_path / "archive").read_bytes())
    assert len(uncompressed) < 1 << 20
    subprocess.run(["tar", "x"], input=uncompressed, cwd=tmp_path / "by-tar", check=True)
    extract_entries((entry for entry in read_archive(tmp_path / "archive") if entry.path == "b"), tmp_path / "by-us")
    assert len({(tmp_path / name / "b").read_bytes() for name in ("source", "by-tar", "by-us")}) == 1


def test_a_change_contains_only_modified_paths_with_their_mtimes(backend, tmp_path):
    (tmp_path / "base/d").mkdir(parents=True)
    for name in ("same", "d/same", "d/old"):
        (tmp_path / "base" / name).write_text("x")
    sandbox = backend.create_sandbox(SandboxSpec(Path(tempfile.mkdtemp(dir=backend.scratch)), tmp_path / "base"))
    sandbox.run(Command(["sh", "-c", "rm d/old; touch -d @1700000000.25 new"], 60, TruncatingBuffer()))
    write_archive(sandbox.workspace.iter_changes(), tmp_path / "change")
    stored = {entry.path: entry for entry in read_archive(tmp_path / "change")}
    assert {path: entry.kind for path, entry in stored.items()} == {"d": "directory", "d/old": "deleted", "new": "file"}
    assert stored["new"].mtime == 1700000000.25


@pytest.mark.parametrize(
    "entries",
    [
        [Entry("../out/x", "fifo")],
        [Entry("/x", "fifo")],
        [Entry("a", "link", target="../out"), Entry("a/x", "fifo")],
        [Entry("a", "directory", 0o755), Entry("a", "link", target="../out"), Entry("a/x", "fifo")],
    ],
)
def test_a_snapshot_cannot_write_outside_its_root(tmp_path, entries):
    for name in ("in", "out"):
        (tmp_path / name).mkdir()
    with pytest.raises(StoreError, match="unsafe path"):
        extract_entries(entries, tmp_path / "in")
    assert not os.listdir(tmp_path / "out")
