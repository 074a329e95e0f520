import asyncio
import socket
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

import evalfleet
from evalfleet.store import open_store
from scripts.tools import ensure_conda_bin
from tests.support.browser import launch_chromium, open_checked_page, start_dashboard
from tests.support.cli import Cli
from tests.support.sample_runs import run_sample_suite, write_sample_suite
from tests.support.sample_store import run_early_stop, run_formats_suite, run_ranked_rows, store_scripted_runs

# Reached only by a failing test.
TIMEOUT_MS = 120_000
expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="session")
def browser():
    """The process's Chromium and Playwright's event loop.

    Playwright leaves its loop registered as running in this thread, which would break `asyncio.run` in other tests.
    The loop is therefore registered only while a test has a page open.
    """
    with launch_chromium() as launched:
        loop = asyncio.get_running_loop()
        asyncio._set_running_loop(None)
        yield launched, loop
        asyncio._set_running_loop(loop)


@pytest.fixture
def page(browser):
    # Installing a tool needs its own event loop.
    for tool in ("bubblewrap", "minio"):
        ensure_conda_bin(tool)
    launched, loop = browser
    asyncio._set_running_loop(loop)
    try:
        with open_checked_page(launched) as opened:
            opened.set_default_timeout(TIMEOUT_MS)
            yield opened
    finally:
        asyncio._set_running_loop(None)


@pytest.fixture(scope="session")
def sample_runs(tmp_path_factory, minio):
    """Runs of every kind in MinIO, served and exported. The latest two are a baseline and a regressed run."""
    cli = Cli(tmp_path_factory.mktemp("sample-runs"))
    cli.env |= minio.env | {"EVALFLEET_STORE": minio.create_store_url()}
    ids = {"formats": run_formats_suite(cli), "stopped": run_early_stop(cli)}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in cli.env.items():
            patch.setenv(name, value)
        ids |= {"ranked": run_ranked_rows(cli, ["a", "b"]), "ranked_worse": run_ranked_rows(cli, ["a", "c", "d", "b"])}
        ids |= store_scripted_runs(open_store(cli.env["EVALFLEET_STORE"]))
        loaded = {name: evalfleet.load_run(run) for name, run in ids.items()}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        suite = write_sample_suite(cli, port)
        baseline, regressed = (run_sample_suite(cli, suite, model, "--trials", 2) for model in ("good", "worse"))
    cli("view", "--export", "site")
    cli("pull", regressed, "pulled")
    urls = {
        "server": start_dashboard(cli),
        "export": (cli.directory / "site/index.html").as_uri(),
        "report": (cli.directory / "pulled/report.html").as_uri(),
    }
    ids |= {"baseline": baseline, "regressed": regressed}
    yield SimpleNamespace(
        cli=cli, ids=ids, loaded=loaded, baseline=baseline, regressed=regressed, urls=urls, blocked_port=port
    )
    cli.close()


@pytest.fixture(params=["server", "export"])
def open_view(request, sample_runs, page):
    """A function that opens a path such as "run/{regressed}", on the server and then in the export."""
    return lambda path: page.goto(f"{sample_runs.urls[request.param]}#/{path.format_map(sample_runs.ids)}")
