"""Run the README's commands as a new user, in a new Debian root that has only Python 3.15, git and certificates.

    sudo python3 -m scripts.fresh_debian [ARGUMENTS OF ./dev test]

It needs debootstrap, and tests the last commit, not the working tree.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
RELEASE = "trixie"
_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
# Without these, uv and npm would trust only their bundled certificate authorities.
_CA_VARIABLES = [f"{name}={_CERTIFICATES}" for name in ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS")]
_ENVIRONMENT = ["PATH=/usr/sbin:/usr/bin", "LANG=C.UTF-8", *_CA_VARIABLES]
# pivot_root, since the kernel gives no user namespace, and so no bubblewrap, to a process under chroot.
_ENTER_ROOT_SCRIPT = """
set -e
mount --bind "$0" "$0"
cd "$0"
mount -t proc proc proc
mount -t sysfs -o ro sysfs sys
mount -t tmpfs -o mode=755 dev dev
for device in null zero full random urandom tty; do
    touch dev/$device
    mount --bind /dev/$device dev/$device
done
mkdir dev/pts dev/shm
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
mount -t tmpfs shm dev/shm
ln -s pts/ptmx /proc/self/fd dev/
for stream in 0:in 1:out 2:err; do ln -s fd/${stream%:*} dev/std${stream#*:}; done
pivot_root . mnt
umount --lazy /mnt
exec env -i "$@"
"""


@contextmanager
def create_root(*packages: str) -> Iterator[Path]:
    """Yield a Debian root with a clone of the checkout in /src."""
    if os.geteuid() != 0 or not shutil.which("debootstrap"):
        raise SystemExit("this needs root and debootstrap")
    with tempfile.TemporaryDirectory(prefix="debian-", dir="/var/tmp") as directory:
        root = Path(directory)
        root.chmod(0o755)
        included = ",".join(["python3", "git", "ca-certificates", *packages])
        argv = ["unshare", "--mount", "debootstrap", "--variant=minbase", f"--include={included}", RELEASE, directory]
        subprocess.run(argv, check=True, stdout=subprocess.DEVNULL)
        # Reach the package registries as this machine does, which may be through a mirror with its own authority.
        shutil.copy("/etc/hosts", root / "etc")
        shutil.copytree(
            "/usr/local/share/ca-certificates", root / "usr/local/share/ca-certificates", dirs_exist_ok=True
        )
        subprocess.run(build_root_command(root, "update-ca-certificates"), check=True, stdout=subprocess.DEVNULL)
        subprocess.run(["git", "clone", "--quiet", "--no-local", CHECKOUT, root / "src"], check=True)
        yield root


def build_root_command(root: Path, *command: str, extra_namespaces: tuple[str, ...] = ()) -> list[str]:
    """Return the argv that runs `command` in `root`. Its mounts and processes end with it."""
    namespaces = [f"--{kind}" for kind in ("mount", "pid", "uts", "ipc", *extra_namespaces)]
    return ["unshare", *namespaces, "--kill-child", "sh", "-c", _ENTER_ROOT_SCRIPT, str(root), *_ENVIRONMENT, *command]


def main() -> int:
    with create_root("python3-venv") as root:
        subprocess.run(build_root_command(root, "/src/deploy/install_python.sh", "/opt/python"), check=True)
        (root / "usr/local/bin/python3").symlink_to("/opt/python/bin/python3.15")
        script = "export PATH=/usr/local/bin:$PATH; cd /src && ./dev demo && "
        script += shlex.join(["./dev", "test", *sys.argv[1:]])
        # The shell stays, as process 1, to reap orphans.
        as_user = 'useradd --create-home user && chown -R user: /src && runuser -u user -- sh -c "$0"; exit $?'
        return subprocess.call(build_root_command(root, "sh", "-c", as_user, script))


if __name__ == "__main__":
    sys.exit(main())
