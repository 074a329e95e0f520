"""The `http` grader's client. It runs inside the sandbox, on the standard library alone.

Its directory holds `build`, `start` and job.json. The app's output goes to stderr, and one JSON result to stdout.
"""

import json
import socket
import subprocess
import sys
import time
from html.parser import HTMLParser
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

_JOB_DIRECTORY = Path(__file__).parent
_MAX_PAGE_BYTES = 32 << 20
_MAX_REDIRECTS = 10
_INVISIBLE_TAGS = ("script", "style", "title", "template")
_INLINE_TAGS = "a abbr b code em i mark small span strong sub sup u".split()


class PageError(Exception):
    """A page did not load with the expected status."""


class PageContent(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.text: list[str] = []
        self.links: list[str] = []
        self._invisible_depth = 0

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._invisible_depth += tag in _INVISIBLE_TAGS
        self.handle_data("" if tag in _INLINE_TAGS else " ")
        if tag == "a" and not self._invisible_depth and (link := dict(attrs).get("href")):
            self.links.append(link.strip())

    def handle_endtag(self, tag: str) -> None:
        self._invisible_depth = max(self._invisible_depth - (tag in _INVISIBLE_TAGS), 0)
        self.handle_data("" if tag in _INLINE_TAGS else " ")

    def handle_data(self, data: str) -> None:
        if not self._invisible_depth:
            self.text.append(data)


class AppClient:
    def __init__(self, host: str, port: int) -> None:
        self.host, self.port = host, port

    def is_listening(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((self.host, self.port)) == 0

    def resolve_link(self, page: str, link: str) -> str | None:
        """Return the path and query of `link` relative to `page`, or None if it is external."""
        try:
            url = urlsplit(urljoin(f"http://{self.host}:{self.port}{page}", link))
        except ValueError:
            return None
        if url.netloc not in (f"{self.host}:{self.port}", f"localhost:{self.port}"):
            return None
        return (url.path or "/") + (f"?{url.query}" if url.query else "")

    def fetch_page(self, path: str, expected_status: int = 200) -> tuple[str, PageContent]:
        """Return the final path after redirects, and the page's content."""
        requested_path = path
        for _ in range(_MAX_REDIRECTS):
            connection = HTTPConnection(self.host, self.port)
            try:
                connection.request("GET", quote(path, safe="/?&=%:+,;@"), headers={"Accept": "text/html,*/*"})
                response = connection.getresponse()
                body = response.read(_MAX_PAGE_BYTES).decode(errors="replace")
            except (OSError, HTTPException) as error:
                raise PageError(f"{requested_path} did not load: {error}") from None
            if response.status == expected_status:
                content = PageContent()
                if "html" in response.getheader("Content-Type", "html"):
                    content.feed(body)
                    content.close()
                else:
                    content.text = [body]
                return path, content
            location = response.getheader("Location") if 300 <= response.status < 400 else None
            if not location or not (target := self.resolve_link(path, location)):
                raise PageError(f"{requested_path} answered {response.status}, not {expected_status}")
            path = target
        raise PageError(f"{requested_path} redirects more than {_MAX_REDIRECTS} times")

    def check_page(self, page: dict[str, Any]) -> list[str]:
        failures = []
        try:
            path, content = self.fetch_page(page["path"], page["status"])
            visible_text = " ".join("".join(content.text).split())
            failures += [
                f'{page["path"]} does not show "{text}"'
                for text in page["contains"]
                if " ".join(text.split()) not in visible_text
            ]
            targets = list(filter(None, (self.resolve_link(path, link) for link in content.links)))
            for link in page["links"]:
                if matching := [target for target in targets if _normalize_path(target) == _normalize_path(link)]:
                    self.fetch_page(matching[0])
                else:
                    failures.append(f"{page['path']} has no link to {link}")
        except PageError as error:
            failures.append(str(error))
        return failures


def _normalize_path(target: str) -> str:
    return unquote(target.partition("?")[0]).rstrip("/")


def run_job(job: dict[str, Any]) -> tuple[str, int, list[str]]:
    """Return the last step, its script's exit code, and the failures."""
    if code := subprocess.call(["sh", "-e", _JOB_DIRECTORY / "build"], stdout=sys.stderr):
        return "build", code, [f"the app does not build (exit {code})"]
    app, deadline = AppClient(job["host"], job["port"]), time.monotonic() + job["start_timeout"]
    server = subprocess.Popen(["sh", "-e", _JOB_DIRECTORY / "start"], stdout=sys.stderr, start_new_session=True)
    while not app.is_listening():
        # A script that exits with 0 may have left the server in the background.
        if exit_code := server.poll():
            return "start", exit_code, [f"the app exited with {exit_code} before it opened its port"]
        if time.monotonic() > deadline:
            return "start", 0, [f"the app did not open $PORT within {job['start_timeout']:g}s"]
        time.sleep(0.02)
    return "pages", 0, [failure for page in job["pages"] for failure in app.check_page(page)]


if __name__ == "__main__":
    result = run_job(json.loads((_JOB_DIRECTORY / "job.json").read_text()))
    print(json.dumps(dict(zip(("step", "code", "failures"), result, strict=True))))
