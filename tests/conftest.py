import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from evalfleet.workers.fleet.registry import JobRegistry
from tests.support.cli import Cli
from tests.support.images import base_image, image_registry  # noqa: F401
from tests.support.rows_model import RowsModel
from tests.support.servers import Minio, Redis

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

# No test may see the developer's own keys or endpoints.
for name in list(os.environ):
    ours = name.startswith("EVALFLEET_") and name != "EVALFLEET_DEV_TOOLS"
    if ours or name.startswith(
        ("AWS_", "OPENAI_", "ANTHROPIC_", "CLAUDE", "GEMINI_", "GOOGLE_", "COPILOT_", "GITHUB_")
    ):
        del os.environ[name]
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# A shell's background job ignores Ctrl-C, and every command under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture(scope="session")
def shared_broker(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def broker(request, tmp_path):
    if request.node.get_closest_marker("dedicated_broker"):
        with Redis(tmp_path / "redis") as server:
            yield server
        return
    server = request.getfixturevalue("shared_broker")
    server.client.flushall()
    process, config = server.process, server.client.config_get()
    yield server
    if server.process is not process or process.poll() is not None or server.client.config_get() != config:
        server.kill()
        (server.directory / "dump.rdb").unlink(missing_ok=True)
        server.start()


@pytest.fixture
def registry(broker):
    return JobRegistry(broker.url)


@pytest.fixture
def cli(tmp_path):
    """Local runs, with a directory store."""
    driver = Cli(tmp_path)
    yield driver
    driver.close()


@pytest.fixture
def fleet(cli, broker, minio):
    """`cli`, pointed at Redis and MinIO. No worker is started."""
    cli.env |= minio.env | {"EVALFLEET_BROKER": broker.url, "EVALFLEET_STORE": minio.create_store_url()}
    return cli


@pytest.fixture(params=["local", "fleet"])
def anywhere(request, cli):
    """`cli` on each dispatcher in turn."""
    if request.param == "fleet":
        request.getfixturevalue("fleet").worker("--slots", "2")
    return cli


@pytest.fixture
def model(cli):
    """A scripted model for rows. Request it before `anywhere`, so that the worker starts with its address."""
    with RowsModel() as server:
        cli.env |= server.env
        yield server


@pytest.fixture
def api_environment(cli, monkeypatch):
    """`cli`, after giving this process its environment and directory, so that the API can be called in-process."""
    for name in os.environ.keys() - cli.env.keys() - {"PYTEST_CURRENT_TEST", "EVALFLEET_DEV_TOOLS"}:
        monkeypatch.delenv(name)
    for name, value in cli.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(cli.directory)
    return cli


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep each file's tests in one xdist worker, and all of the dashboard's, so that their fixtures are built once."""
    for item in items:
        is_dashboard = item.path.parent.name == "dashboard"
        item.add_marker(
            pytest.mark.xdist_group("dashboard" if is_dashboard else f"{item.path.parent.name}-{item.path.stem}")
        )
