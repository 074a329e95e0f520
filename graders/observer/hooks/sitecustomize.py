"""Installs the hooks, then imports the `sitecustomize` that this one shadows. Any Python version can parse it."""

import os
import sys

_directory = os.path.dirname(__file__)
try:  # noqa: SIM105 (importing contextlib costs milliseconds)
    __import__("evalfleet_startup").install_hooks()
except Exception:  # an unsupported Python version runs unobserved
    pass

_search_path, _module = sys.path[:], sys.modules.pop("sitecustomize")
sys.path[:] = [entry for entry in sys.path if entry != _directory]
try:
    __import__("sitecustomize")
except ImportError as error:
    if getattr(error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _module)
    if _directory in _search_path:
        sys.path.append(_directory)
