"""The dashboard's HTML page, with inline scripts and styles."""

import base64
import hashlib
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Literal

from evalfleet.reports.dashboard.pagination import encode_document
from evalfleet.store import Store

_STATIC_DIRECTORY = Path(__file__).parent / "static"
PageMode = Literal["server", "export", "report"]


@cache
def _bundle_scripts() -> str:
    """Concatenate the modules, because a page opened from a file: URL cannot import them."""
    modules = sorted(_STATIC_DIRECTORY.rglob("*.js"), key=lambda path: (path.name == "main.js", path.name))
    return "".join(re.sub(r"(?m)^import [^;]*;\n", "", path.read_text("utf-8")) for path in modules)


@cache
def _bundle_styles() -> str:
    return "".join(path.read_text("utf-8") for path in sorted(_STATIC_DIRECTORY.rglob("*.css")))


def _compute_csp_hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def build_content_policy(source: PageMode) -> str:
    """Return a policy that allows only the page's script and style, plus the document scripts of an export."""
    script = _compute_csp_hash(_bundle_scripts()) + (" 'strict-dynamic'" if source == "export" else "")
    style = _compute_csp_hash(_bundle_styles())
    rules = ["default-src 'none'", f"script-src {script}", f"style-src {style}", "img-src data:"]
    rules += ["base-uri 'none'", "form-action 'none'"]
    if source == "server":
        rules.append("connect-src 'self'")
    if source != "export":
        rules.append("require-trusted-types-for 'script'")
    return "; ".join(rules)


def render_page(
    source: PageMode, store: Store, documents: Mapping[str, object] | None = None, **settings: object
) -> bytes:
    """Render the page with `documents` embedded in it. source.js reads `settings`."""
    # The page's commands name the store, but a page that may be shared does not reveal a local path.
    settings["store"] = store.url if source == "server" or "://" in store.url else None
    parts = {
        "policy": build_content_policy(source),
        "style": _bundle_styles(),
        "site": encode_document({"settings": {"source": source, **settings}, "documents": documents or {}}),
        "script": _bundle_scripts(),
    }
    return (_STATIC_DIRECTORY / "index.html").read_text("utf-8").format_map(parts).encode()
