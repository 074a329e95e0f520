import os
import random
import struct

from evalfleet.filesystem.archive import read_archive, write_archive
from evalfleet.sandbox.container.ownership import get_host_owner
from tests.support.containers import run_script

FILES = {f"{top}/{middle}/{name}": name for top in ("app", "opt") for middle in "ab" for name in "ab"}
OPERATIONS = (
    "rm -rf {0}",
    "rm -rf {0}; mkdir -p {0}",
    "mkdir -p {0}",
    "echo {2} >>{0}",
    "mv -T {0} {1}",
    "ln -sfT {1} {0}",
    "mkfifo {0}.fifo",
    "test -f {0} && ln -P {0} {0}.link",
    "chown -h {2}:{2} {0}",
    "test -L {0} || chmod {3} {0}",
    "touch {0}/.wh.a",
    "test -f {0} && truncate -s 3M {0}",
)
LISTING = """cd /; find app opt -printf '%p %y %m %U:%G %l' '(' -type f -printf ' %n %s %Ts ' -exec cksum {} ';' \
    -o -printf '\\n' ')' 2>&1 | sort"""


def create_script(generator):
    def choose_path():
        depth = generator.choices(range(3), [1, 6, 8])[0]
        return "/".join(["", generator.choice(["app", "opt"]), *generator.choices("abc", k=depth)])

    arguments = (
        (choose_path(), choose_path(), generator.randrange(2000), generator.choice(["0", "4755", "1777"]))
        for _ in range(12)
    )
    return "\n".join(["set +e", *(generator.choice(OPERATIONS).format(*values) for values in arguments), "true"])


def copy_change(source, target):
    archive = source.spec.scratch / "change"
    write_archive(source.workspace.iter_changes(), archive)
    target.workspace.apply_entries(read_archive(archive))
    write_archive(source.iter_root_changes(), archive)
    target.write_entries("/", read_archive(archive))


def test_a_stored_change_restores_any_sequence_of_operations(run_in_slot, image_registry):
    image = image_registry.push_debian_image("changes:1", FILES, WorkingDir="/app")

    @run_in_slot
    def check(slot):
        for seed in range(20):
            with slot.open_sandbox(image=image) as original, slot.open_sandbox(image=image) as restored:
                run_script(original, script := create_script(random.Random(seed)))
                copy_change(original, restored)
                listings = [run_script(sandbox, LISTING, workdir="/") for sandbox in (original, restored)]
                assert listings[0] == listings[1], f"{script}\n{listings[0]}\n\n{listings[1]}"


def test_the_workspace_change_lists_only_what_differs(run_in_slot, image_registry):
    image = image_registry.push_debian_image("changes:1", FILES, WorkingDir="/app")

    @run_in_slot
    def check(slot):
        with slot.open_sandbox(image=image) as sandbox:
            run_script(sandbox, ": >>a/a; touch a/temporary; rm a/temporary; rm -r b; mkdir b; echo >b/a; echo >/opt/x")
            changes = [(entry.path, entry.kind) for entry in sandbox.workspace.iter_changes()]
            assert changes == [("b", "directory"), ("b/a", "file"), ("b/b", "deleted")]
            assert [entry.path for entry in sandbox.iter_root_changes()] == ["opt", "opt/x"]


def test_access_control_lists_and_file_capabilities_are_stored_with_the_images_ids(run_in_slot):
    def create_acl(uid):
        entries = (1, 6, -1), (2, 4, uid), (4, 0, -1), (16, 4, -1), (32, 0, -1)
        return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)

    capability = struct.pack("<5I", 0x0200_0001, 1, 0, 0, 0)  # CAP_CHOWN

    @run_in_slot
    def check(slot):
        with slot.open_sandbox() as original, slot.open_sandbox() as restored:
            run_script(original, "echo text >private; cp /bin/chown .")
            root = original.workspace.root
            os.setxattr(root / "private", "system.posix_acl_access", create_acl(get_host_owner(77, 0)[0]))
            os.setxattr(root / "chown", "security.capability", capability)
            assert [entry.xattrs for entry in original.workspace.iter_changes()] == [
                {"security.capability": capability},
                {"system.posix_acl_access": create_acl(77)},
            ]
            copy_change(original, restored)
            assert run_script(restored, "cat private; ./chown 5 private", user="77") == "text"
            run_script(restored, "! cat private", user="78")
