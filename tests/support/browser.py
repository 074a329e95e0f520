"""Helpers that launch Chromium with Playwright and start the dashboard server."""

import json
import os
import platform
import shutil
import subprocess
import sys
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from scripts.debian import ensure_program
from scripts.tools import ensure_conda_bin

_CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def find_chromium():
    """Return the system's or Debian's Chromium, or None to use Playwright's (Ubuntu packages only a snap)."""
    if shutil.which("chromium") or (sys.platform == "linux" and platform.freedesktop_os_release()["ID"] == "debian"):
        return ensure_program("chromium", "chromium")
    subprocess.run([sys.executable, "-m", "playwright", "install", "chromium"], check=True)
    return None


@contextmanager
def launch_chromium():
    # The Node.js in Playwright's wheel needs libatomic, which a bare system lacks.
    os.environ["PLAYWRIGHT_NODEJS_PATH"] = str(ensure_conda_bin("node") / "node")
    path = find_chromium()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_CHROMIUM_FLAGS)
        yield browser
        browser.close()


@contextmanager
def open_checked_page(browser, **options):
    """Open a page, and assert on exit that it had no console error, dialog or request to another host."""
    context = browser.new_context(**{"viewport": {"width": 1280, "height": 900}, "locale": "en-US"} | options)
    page, violations = context.new_page(), []
    local_prefixes = ("http://127.0.0.1:", "file://", "data:")
    context.on("console", lambda message: message.type in ("error", "warning") and violations.append(message.text))
    context.on("weberror", lambda event: violations.append(event.error.stack))
    context.on("dialog", lambda dialog: (violations.append(dialog.message), dialog.dismiss()))
    context.on("request", lambda request: request.url.startswith(local_prefixes) or violations.append(request.url))
    try:
        yield page
    finally:
        context.close()
        assert violations == []


def start_dashboard(cli, *arguments):
    """Start `evalfleet view` and return its URL."""
    process = cli.start("view", "--port", 0, "--json", *arguments)
    line = process.stdout.readline()
    assert line, process.stderr.read()
    return json.loads(line)["url"]
