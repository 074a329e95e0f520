"""Bootstrap of a minimal Debian root file system as one image layer. It needs apt and Debian's keyring on the host."""

import subprocess
import tempfile
from functools import partial
from pathlib import Path

from evalfleet.images.user_namespace import become_root, remove_mapped_path, run_in_namespace
from scripts.tools import ensure_installed

_SOURCE = "http://deb.debian.org/debian trixie main"
_PACKAGES = "?essential", "apt", "mawk", "passwd", "procps", "sudo"
_INSTALL_SCRIPT = r"""
mkdir -m 755 root
for archive in archives/*.deb; do
    # Uncompressed copies, so that each package is decompressed once although it is unpacked twice.
    name=$(basename "$archive")
    mkdir -p members root/packages
    (cd members && ar x "../$archive" && xz -d data.tar.xz && tar -xf data.tar -C ../root --keep-directory-symlink &&
        ar qcS "../root/packages/$name" debian-binary control.tar.* data.tar && rm ./*)
done
cd root
mkdir -p dev var/lib/dpkg
touch dev/null var/lib/dpkg/status
ln -s mawk usr/bin/awk
printf '%s\n' force-unsafe-io 'path-exclude /usr/share/doc/*' 'path-exclude /usr/share/locale/*' \
    'path-exclude /usr/share/man/*' 'path-include /usr/share/man/man?' >etc/dpkg/dpkg.cfg.d/minimal
printf '#!/bin/sh\nexit 101\n' >usr/sbin/policy-rc.d
chmod 755 usr/sbin/policy-rc.d
chroot . sh -ec '
    dpkg --force-depends --install packages/base-passwd_*
    dpkg --force-depends --install packages/base-files_*
    dpkg --force-depends --unpack packages/*
    dpkg --configure --pending'
rm -r dev/null packages usr/share/doc/* usr/share/locale/* usr/share/man/*/*
echo "deb $1" >etc/apt/sources.list
echo 'Acquire::Languages "none";' >etc/apt/apt.conf.d/no-languages
tar --numeric-owner -c . | gzip -1
"""


def ensure_debian_layer():
    """Return the path of the gzipped layer, which is built on first use."""
    return ensure_installed("debian-layer-1", _build_layer) / "layer.tar.gz"


def _build_layer(prefix):
    prefix.mkdir(exist_ok=True)
    scratch = Path(tempfile.mkdtemp())
    try:
        _download_packages(scratch)
        run_in_namespace(partial(_install_packages, scratch, prefix / "layer.tar.gz"))
    finally:
        remove_mapped_path(scratch)


def _download_packages(scratch):
    for directory in ("lists/partial", "archives/partial", "empty"):
        (scratch / directory).mkdir(parents=True)
    (scratch / "status").touch()
    keyring = "/usr/share/keyrings/debian-archive-keyring.gpg"
    (scratch / "sources.list").write_text(f"deb [signed-by={keyring}] {_SOURCE}\n")
    settings = {
        "Dir::State::Lists": scratch / "lists",
        "Dir::State::Status": scratch / "status",
        "Dir::Cache": scratch,
        "Dir::Etc::SourceList": scratch / "sources.list",
        "Dir::Etc::SourceParts": scratch / "empty",
        "Acquire::Languages": "none",
        "Acquire::GzipIndexes": "false",
        "APT::Sandbox::User": "root",
        "Debug::NoLocking": 1,
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", *_PACKAGES], check=True)


def _install_packages(scratch, layer_path):
    env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "DEBIAN_FRONTEND": "noninteractive"}
    with layer_path.open("wb") as layer:
        become_root()
        argv = ["bash", "-eo", "pipefail", "-c", f"exec 3>&1 >&2\n{_INSTALL_SCRIPT.strip()} >&3", "bash", _SOURCE]
        result = subprocess.run(argv, cwd=scratch, env=env, umask=0o022, stdout=layer, stderr=subprocess.PIPE)
    assert result.returncode == 0, result.stderr.decode()[-4000:]
