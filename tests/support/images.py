"""A real registry server on loopback, and images to push to it. tests/conftest.py imports the fixtures."""

import gzip
import hashlib
import io
import json
import platform
import re
import shutil
import subprocess
import tarfile
from compression import zstd
from functools import cache
from pathlib import Path

import pytest
import urllib3

from scripts.debian import ensure_program
from tests.support.debian_layer import ensure_debian_layer
from tests.support.servers import Server

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
IMAGE_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_OCI = "application/vnd.oci.image"


def compute_digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def create_layer(entries, compress=gzip.compress):
    """Return a layer of {path: content}.

    Content is text (executable if it starts with #!), None for a directory, or a dict of `TarInfo` attributes with
    optional `data`.
    """
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path, content in entries.items():
            if content is None:
                content = {"type": tarfile.DIRTYPE, "mode": 0o755}
            elif isinstance(content, str):
                content = {"data": content.encode(), "mode": 0o755 if content.startswith("#!") else 0o644}
            member, attributes = tarfile.TarInfo(path), dict(content)
            data = attributes.pop("data", b"")
            for name, value in {"size": len(data), **attributes}.items():
                setattr(member, name, value)
            archive.addfile(member, io.BytesIO(data))
    return compress(buffer.getvalue())


@cache
def describe_layer(layer):
    """Return the media type and the diff id of `layer`."""
    for magic, suffix, decompress in ((b"\x1f\x8b", "+gzip", gzip.decompress), (b"\x28\xb5", "+zstd", zstd.decompress)):
        if layer.startswith(magic):
            return f"{_OCI}.layer.v1.tar{suffix}", compute_digest(decompress(layer))
    return f"{_OCI}.layer.v1.tar", compute_digest(layer)


@cache
def read_debian_layer():
    return ensure_debian_layer().read_bytes()


@cache
def create_shell_layer():
    """Return a layer of the host's bash, cat and sleep, with their libraries."""
    programs = [shutil.which(name, path=IMAGE_PATH) for name in ("bash", "cat", "sleep")]
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *programs], text=True))
    sources = {f"bin/{Path(path).name}": path for path in programs} | {path[1:]: path for path in libraries}
    entries = {name: {"data": Path(path).read_bytes(), "mode": 0o755} for name, path in sources.items()}
    entries["bin/sh"] = {"type": tarfile.SYMTYPE, "linkname": "bash"}
    return create_layer(dict.fromkeys(("dev", "etc", "proc", "run", "sys", "tmp")) | entries, zstd.compress)


class ImageRegistry(Server):
    """Debian's docker-registry. Servers with the same `storage` serve the same images."""

    def __init__(self, directory, storage=None, **config):
        super().__init__(directory)
        self.address, self.storage, self._config = f"{self.host}:{self.port}", storage or directory / "data", config

    def build_command(self):
        config = {"version": "0.1", "storage": {"filesystem": {"rootdirectory": str(self.storage)}}, **self._config}
        config["http"] = {"addr": self.address, **config.get("http", {})}
        (self.directory / "config.yml").write_text(json.dumps(config))
        return [ensure_program("docker-registry", "docker-registry"), "serve", "config.yml"], {"PATH": "/usr/bin:/bin"}

    def is_ready(self):
        return "listening on" in (self.directory / "server.log").read_text()

    def count_requests(self, text):
        """Return the number of GET requests so far whose path contains `text`."""
        lines = (self.directory / "server.log").read_text().splitlines()
        return sum('] "GET /' in line and text in line for line in lines)

    def push_image(self, name, layers, *, architecture=ARCHITECTURE, diff_ids=None, **config):
        """Push `name`, which is `REPOSITORY:TAG`, and return its reference. `config` has keys such as `User`."""
        self.push_manifest(name, layers, architecture=architecture, diff_ids=diff_ids, **config)
        return f"{self.address}/{name}"

    def push_debian_image(self, name, files=None, **config):
        """Push the Debian base, with a second layer of `files` (see `create_layer`), and return its reference."""
        return self.push_image(name, [read_debian_layer(), *([create_layer(files)] if files else [])], **config)

    def push_manifest(self, name, layers, *, architecture=ARCHITECTURE, diff_ids=None, **config):
        """`push_image`, but return the manifest's descriptor."""
        repository, target = name.partition(":")[0], {"os": "linux", "architecture": architecture}
        rootfs = {"type": "layers", "diff_ids": diff_ids or [describe_layer(layer)[1] for layer in layers]}
        document = {**target, "config": {"Env": [f"PATH={IMAGE_PATH}"], **config}, "rootfs": rootfs}
        manifest = {
            "config": self._push_blob(repository, f"{_OCI}.config.v1+json", json.dumps(document).encode()),
            "layers": [self._push_blob(repository, describe_layer(layer)[0], layer) for layer in layers],
        }
        return self._put_manifest(name, f"{_OCI}.manifest.v1+json", manifest) | {"platform": target}

    def push_index(self, name, descriptors):
        self._put_manifest(name, f"{_OCI}.index.v1+json", {"manifests": descriptors})
        return f"{self.address}/{name}"

    def _put_manifest(self, name, media_type, fields):
        data = json.dumps({"schemaVersion": 2, "mediaType": media_type, **fields}).encode()
        url = f"http://{self.address}/v2/{name.replace(':', '/manifests/')}"
        response = urllib3.request("PUT", url, body=data, headers={"Content-Type": media_type})
        assert response.status == 201, response.data
        return {"mediaType": media_type, "digest": compute_digest(data), "size": len(data)}

    def _push_blob(self, repository, media_type, data):
        digest, blobs = compute_digest(data), f"http://{self.address}/v2/{repository}/blobs"
        # The Debian layer is uploaded once, and mounted into other repositories.
        response = urllib3.request("POST", f"{blobs}/uploads/?mount={digest}&from=debian")
        if response.status != 201:
            response = urllib3.request("PUT", f"{response.headers['Location']}&digest={digest}", body=data, timeout=120)
        assert response.status == 201, response.data
        return {"mediaType": media_type, "digest": digest, "size": len(data)}


@pytest.fixture(scope="session")
def image_registry(tmp_path_factory):
    with ImageRegistry(tmp_path_factory.mktemp("image-registry")) as server:
        yield server


@pytest.fixture(scope="session")
def base_image(image_registry):
    """The reference of a Debian image with bash, coreutils, apt, passwd, procps and sudo, and no Python."""
    return image_registry.push_debian_image("debian:base")
