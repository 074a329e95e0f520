"""The worker's package mirror settings, as variables for `setup`."""

import configparser
import os
import re
from contextlib import suppress
from pathlib import Path

_MIRROR_VARIABLES = (
    "PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_TRUSTED_HOST UV_INDEX UV_INDEX_URL UV_DEFAULT_INDEX UV_EXTRA_INDEX_URL "
    "NPM_CONFIG_REGISTRY npm_config_registry YARN_REGISTRY YARN_NPM_REGISTRY_SERVER COREPACK_NPM_REGISTRY "
    "BUN_CONFIG_REGISTRY GOPROXY GOSUMDB GONOSUMDB CONDA_CHANNEL_ALIAS RUSTUP_DIST_SERVER HF_ENDPOINT"
).split()
_PIP_FILES = ("/etc/xdg/pip/pip.conf", "/etc/pip.conf", "~/.pip/pip.conf", "~/.config/pip/pip.conf")
_KEY_VALUE_FILES = (("~/.npmrc", "registry", "npm_config_registry"), ("~/.config/go/env", "GOPROXY", "GOPROXY"))


def read_mirror_variables() -> dict[str, str]:
    """Return only the mirror settings: the configuration files also hold publishing tokens."""
    variables = _read_pip_config()
    for file, key, name in _KEY_VALUE_FILES:
        with suppress(OSError):
            text = Path(file).expanduser().read_text(errors="replace")
            if values := re.findall(rf"""(?m)^\s*{key}\s*=\s*["']?([^\s"']+)""", text):
                variables[name] = values[-1]
    if os.environ.get("NPM_CONFIG_REGISTRY"):
        variables.pop("npm_config_registry", None)
    variables |= {name: os.environ[name] for name in _MIRROR_VARIABLES if os.environ.get(name)}
    # A sandbox cannot see a mirror that is a host directory.
    urls = {name: [word for word in value.split() if not word.startswith("file:")] for name, value in variables.items()}
    return {name: " ".join(words) for name, words in urls.items() if words}


def _read_pip_config() -> dict[str, str]:
    config = configparser.ConfigParser(interpolation=None, strict=False)
    with suppress(configparser.Error, UnicodeError):
        config.read(map(os.path.expanduser, _PIP_FILES))
    return {
        f"PIP_{key.upper().replace('-', '_')}": config[section][key]
        for section in ("global", "install")
        for key in ("index-url", "extra-index-url", "trusted-host")
        if config.has_option(section, key)
    }
