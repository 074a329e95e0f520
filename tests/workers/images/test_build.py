import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from evalfleet.errors import HarnessError, StoppedError
from evalfleet.images.base import DockerfileSource
from evalfleet.images.user_namespace import get_id_map
from evalfleet.records.results import Progress
from evalfleet.runs.activity import Activity
from tests.support.cli import find_processes, write_files
from tests.support.images import IMAGE_PATH, create_layer, create_shell_layer
from tests.support.web import RecordingServer

pytestmark = pytest.mark.usefixtures("buildah")
UNIQUE_FILE = "FROM shell\nCOPY input /\nRUN cat /proc/sys/kernel/random/uuid >/unique"
REQUEST = r"""#!/bin/bash
# Print the response to a request for the URL $1 through the proxy.
exec 3<>"/dev/tcp/127.0.0.1/${http_proxy##*:}"
printf 'GET %s HTTP/1.1\r\n\r\n' "$1" >&3
cat <&3
"""


@pytest.fixture(scope="module", autouse=True)
def shell_image(image_registry):
    """Much smaller than Debian, which buildah would unpack for each build."""
    image_registry.push_image("library/shell:latest", [create_shell_layer()])


@pytest.fixture
def write_context(tmp_path):
    def write(dockerfile, files=None, **options):
        context = write_files(tmp_path / secrets.token_hex(4), {"Dockerfile": dockerfile, **(files or {"input": ""})})
        return DockerfileSource(context / "Dockerfile", context, **options)

    return write


def list_activity(machines, plan):
    return Activity.model_validate_json(machines.store.get(f"runs/{plan.run}/activity.json")).lines


def test_stages_heredocs_users_and_sudo(machines, write_context, base_image, image_registry):
    image_registry.push_image("tools/uv:1", [create_layer({"uv": "copied from an image"})])
    dockerfile = f"""
        ARG TAG=latest
        FROM shell:$TAG AS first
        RUN <<EOF
        echo "from a heredoc" >/first
        EOF
        FROM {base_image}
        RUN useradd -u 1234 app && echo 'app ALL=NOPASSWD: ALL' >/etc/sudoers.d/app && rm /usr/bin/yes
        RUN rm -r /etc/skel && mkdir /etc/skel
        WORKDIR /app
        COPY --from=first /first .
        COPY --from=tools/uv:1 /uv .
        COPY --chown=app . .
        USER app
        RUN sudo sh -c 'id -u >by-sudo'
        ENV GREETING="a=b c"
        ENTRYPOINT ["/init", "-x"]
    """
    source = write_context(dockerfile, {"private": "1", "ignored": "2", ".dockerignore": "ignored\n.*\nDockerfile"})
    (source.context / "private").chmod(0o600)
    with machines.open_image(source) as image:
        base, top = image.layer_directories
        assert {path.name: path.read_text().strip() for path in (top / "app").iterdir()} == {
            "first": "from a heredoc",
            "uv": "copied from an image",
            "private": "1",
            "by-sudo": "0",
        }
        assert (top / "app/private").stat().st_uid == get_id_map().uid + 1234
        assert (base / "usr/bin/yes").is_file() and (top / "usr/bin/yes").is_char_device()
        assert "user.overlay.opaque" in os.listxattr(top / "etc/skel") or (top / "etc/skel/.bashrc").is_char_device()
    assert image.config.env == {"PATH": IMAGE_PATH, "GREETING": "a=b c"}
    assert (image.config.user, image.config.workdir, image.config.entrypoint) == ("app", "/app", ("/init", "-x"))


def test_one_machine_builds_and_later_runs_reuse_it(machines, write_context):
    def read_concurrently(plan):
        with ThreadPoolExecutor() as executor:
            reads = [
                executor.submit(machines.read_file, write_context(UNIQUE_FILE), "unique", plan, name) for name in "aab"
            ]
        (text,) = {read.result() for read in reads}
        assert sum(line.startswith("Built ") for line in list_activity(machines, plan)) == 1
        return text

    first = read_concurrently(first_plan := machines.create_plan())
    assert machines.read_file(write_context(UNIQUE_FILE), "unique") == first
    rebuilt = read_concurrently(machines.create_plan(rebuild=True))
    assert machines.read_file(write_context(UNIQUE_FILE), "unique") == rebuilt != first
    assert machines.read_file(write_context(UNIQUE_FILE), "unique", first_plan) == first


@pytest.mark.long
def test_a_changed_input_or_a_missing_blob_builds_again(machines, write_context, image_registry):
    def read_unique(text):
        return machines.read_file(write_context(UNIQUE_FILE.replace("shell", "moving"), {"input": text}), "unique")

    image_registry.push_image("library/moving:latest", [create_shell_layer()])
    texts = [read_unique("1"), read_unique("2")]
    image_registry.push_image("library/moving:latest", [create_shell_layer()], Labels={"version": "2"})
    texts.append(read_unique("2"))
    for key in list(machines.store.keys("blobs/")):
        machines.store.delete(key)
    assert len({*texts, read_unique("2")}) == 4


def test_a_failed_build_reports_its_log_and_is_not_repeated_until_a_resume(machines, write_context):
    source, plan = write_context("FROM shell\nRUN echo the $((6 * 7))nd line; exit 3"), machines.create_plan()

    def count_builds_after_failure(machine):
        with pytest.raises(HarnessError, match=r"(?s)exit status 3.*the 42nd line"):
            machines.read_file(source, "", plan, machine)
        return list_activity(machines, plan).count(f"Building {source}")

    assert [count_builds_after_failure(machine) for machine in "abab"] == [1, 2, 2, 2]
    machines.store.put(f"runs/{plan.run}/progress.json", Progress(trials=1).encode())
    assert count_builds_after_failure("a") == 3


@pytest.mark.parametrize("cause", ["timeout", "cancellation"])
def test_a_stopped_build_leaves_no_process_or_file(machines, write_context, cause):
    marker = f"600.{secrets.randbelow(10**9)}"
    source = write_context(f"FROM shell\nRUN sleep {marker} & wait", timeout=1 if cause == "timeout" else 600)
    provider = machines.create_provider()

    def check_stop():
        if cause == "cancellation" and find_processes(f"sleep {marker}"):
            raise StoppedError

    expected = pytest.raises(HarnessError, match="timed out") if cause == "timeout" else pytest.raises(StoppedError)
    with expected, provider.open_image(source, machines.create_plan(), check_stop):
        pass
    assert not find_processes(f"sleep {marker}")
    assert not list(provider.cache.root.glob("*.partial"))


def test_steps_have_the_network_of_setup_and_the_image_keeps_none_of_it(machines, write_context, tmp_path, monkeypatch):
    with (
        RecordingServer("from the mirror") as mirror,
        RecordingServer("granted") as granted,
        RecordingServer("private") as private,
    ):
        monkeypatch.setenv("PIP_INDEX_URL", f"http://user:mirror-password@{mirror.host}/simple")
        monkeypatch.setenv("PIP_CERT", str(write_files(tmp_path, {"ca.pem": "the bundle"}) / "ca.pem"))
        monkeypatch.setenv("WORKER_SECRET", "worker-secret-value")
        dockerfile = f"""
            FROM shell
            COPY request /
            RUN (/request http://{mirror.host}/; /request http://{granted.host}/; /request http://{private.host}/; \\
                bash -c ': </dev/tcp/{private.host.replace(":", "/")}'; cat $PIP_CERT {tmp_path}/ca.pem; \\
                export -p) >/log 2>&1
        """
        source = write_context(dockerfile, {"request": REQUEST}, allow_hosts=(granted.host,))
        with machines.open_image(source) as image:
            top = image.layer_directories[-1]
            log, paths = (top / "log").read_text(), {str(path.relative_to(top)) for path in top.rglob("*")}
    for expected in ("from the mirror", "granted", "403 Forbidden", "Connection refused", "PIP_INDEX_URL"):
        assert expected in log
    assert log.count("the bundle") == 1
    assert not private.requests
    assert "mirror-password" not in log and "worker-secret-value" not in log
    assert (paths, image.config.env) == ({"log", "request"}, {"PATH": IMAGE_PATH})
    records = [path.read_text() for path in Path(machines.store.url).rglob("*.json")]
    assert not any("mirror-password" in text or "PIP_CERT=" in text for text in records)


def test_a_missing_builder_names_the_fix(machines, write_context, monkeypatch):
    monkeypatch.setenv("PATH", "/nonexistent")
    with pytest.raises(HarnessError, match="Install buildah"):
        machines.read_file(write_context("FROM scratch\nCOPY input /"), "input")
