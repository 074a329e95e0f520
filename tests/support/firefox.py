"""Firefox under geckodriver. Playwright cannot drive a release: up to 157, they lack a BiDi command that it sends."""

import http.client
import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from scripts.debian import ensure_program
from scripts.tools import ensure_conda_bin
from tests.support.servers import wait_until

_ELEMENT_KEY = "element-6066-11e4-a52e-4f735466cecf"
_TIMEOUT_SECONDS = 120


class FirefoxSession:
    """The few WebDriver commands that a test needs. Each waits for its element to exist."""

    def __init__(self, port, binary):
        self._connection, self._prefix = http.client.HTTPConnection("127.0.0.1", port, timeout=2 * _TIMEOUT_SECONDS), ""
        options = {"binary": binary, "args": ["-headless", "-width=1280", "-height=900"]}
        capabilities = {"moz:firefoxOptions": options, "timeouts": {"implicit": _TIMEOUT_SECONDS * 1000}}
        session = self._send("POST", "/session", {"capabilities": {"alwaysMatch": capabilities}})
        self._prefix = f"/session/{session['sessionId']}"

    def _send(self, method, path, body=None):
        data = None if body is None else json.dumps(body)
        self._connection.request(method, self._prefix + path, data, {"Content-Type": "application/json"})
        response = self._connection.getresponse()
        value = json.load(response)["value"]
        assert response.status == 200, (path, body, value)
        return value

    def _find_element(self, selector):
        return "/element/" + self._send("POST", "/element", {"using": "css selector", "value": selector})[_ELEMENT_KEY]

    def open_url(self, url):
        self._send("POST", "/url", {"url": url})

    def reload_page(self):
        self._send("POST", "/refresh", {})

    def click_element(self, selector):
        self._send("POST", f"{self._find_element(selector)}/click", {})

    def type_text(self, selector, text):
        self._send("POST", f"{self._find_element(selector)}/value", {"text": text})

    def get_text(self, selector):
        return self._send("GET", f"{self._find_element(selector)}/text")


@contextmanager
def launch_firefox(directory):
    """Yield a session of the system's or Debian's Firefox, with its profile in `directory`."""
    binary = shutil.which("firefox") or ensure_program("firefox-esr", "firefox-esr")
    argv = [
        ensure_conda_bin("geckodriver") / "geckodriver",
        "--port=0",
        "--websocket-port=0",
        "--profile-root",
        directory,
    ]
    environment = {"PATH": os.environ["PATH"], "HOME": str(directory)}
    options = {"stdout": (log := Path(directory, "geckodriver.log")).open("w"), "stderr": subprocess.STDOUT}
    with options["stdout"], subprocess.Popen(argv, env=environment, start_new_session=True, **options) as driver:
        try:
            port = wait_until(lambda: re.search(r"Listening on 127\.0\.0\.1:(\d+)\n", log.read_text()))[1]
            yield FirefoxSession(int(port), binary)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(driver.pid, signal.SIGKILL)
