"""The host environment: the worker's system directories and toolchains, without its credentials."""

import os
import re
import shutil
import stat
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from evalfleet.environments.base import Environment, Mount, User, is_under

# Toolchain locations; none is a credential.
_INHERITED_VARIABLES = (
    "PYENV_ROOT PYENV_VERSION RBENV_ROOT ASDF_DATA_DIR MISE_DATA_DIR VOLTA_HOME NVM_DIR RUSTUP_HOME "
    "RUSTUP_TOOLCHAIN GOROOT JAVA_HOME DOTNET_ROOT"
).split()
# The other tables of mise's config.toml can hold secrets.
_MISE_TOOLS_TABLE = re.compile(rb"(?ms)^[ \t]*\[tools[].].*?(?=^[ \t]*\[|\Z)")
_SYSTEM_DIRECTORIES = [Path(name) for name in ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")]
# An allowlist, since services keep their passwords in /etc, often readable by all.
_ETC_PATTERNS = (
    "alternatives ld.so.cache ld.so.conf ld.so.conf.d localtime timezone os-release debian_version mime.types "
    "protocols services shells fonts terminfo magic ssl/certs ssl/cert.pem ssl/openssl.cnf pki/tls/certs "
    "pki/tls/openssl.cnf pki/ca-trust ca-certificates crypto-policies java* python3* perl php R mono maven/m2.conf "
    "maven/logging chromium chromium.d ImageMagick*"
).split()
# Each identifies the root of a toolchain, which needs more than its bin/ directory.
_TOOLCHAIN_MARKERS = (
    "pyvenv.cfg conda-meta shims include/node lib/node_modules lib/python3*/os.py lib/rustlib pkg/tool lib/modules "
    "lib/ruby Cellar tools/image"
).split()
# A script's `#!`, a wrapper's `exec`, and the quoted `exec` that pip and uv write where a path will not fit in a `#!`.
_EXEC_TARGET = re.compile(rb"""(?m)^(?:#!|[ \t']*exec'?) *(?:\S*env +(?:-S +)?)?("/[^"\n]+"|'/[^'\n]+'|/\S+)""")
_PTH_FILES = "lib/python3*/site-packages/*.pth"
_MAX_EXEC_DEPTH = 12
_CREDENTIAL_PATHS = (
    ".env .netrc .npmrc etc/npmrc .pypirc pip.conf .condarc condarc credentials credentials.toml .git-credentials "
    "conda-meta/state .aws .ssh"
).split()


class HostEnvironment(Environment):
    def __init__(self, etc_directory: Path | None = None) -> None:
        """`etc_directory` is created to hold the sandbox's /etc. Omit it for a backend that mounts nothing."""
        self._etc_directory = etc_directory
        self._path = list(dict.fromkeys(directory for directory in os.get_exec_path() if directory.startswith("/")))
        manager_variables, self.home_files = _read_version_managers()
        # Python looks for `pip install --user` packages under HOME, so a .pth file points to the host's.
        user_sites = sorted(Path.home().glob(".local/lib/python3*/site-packages"))
        for site in user_sites:
            self.home_files[f".local/lib/{site.parent.name}/site-packages/host.pth"] = os.fsencode(site)
        self.variables = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
        self.variables |= manager_variables
        if (rustup_home := Path.home() / ".rustup").is_dir():
            self.variables.setdefault("RUSTUP_HOME", str(rustup_home))
        self.variables |= {"PATH": ":".join(self._path), "LANG": "C.UTF-8", "TERM": "dumb", "USER": self.user.name}
        self.variables["EMAIL"] = "sandbox@localhost"  # required by `git commit`
        if etc_directory:
            _write_etc(etc_directory, self.user)
            self._visible = [*_SYSTEM_DIRECTORIES, *find_toolchains(self.variables), *user_sites]
            self.variables["PATH"] = ":".join(map(self.map_host_path, self._path))

    def has_program(self, name: str) -> bool:
        return shutil.which(name, path=":".join(self._path)) is not None

    def is_host_program(self, program: str) -> bool:
        return program.startswith("/") and find_toolchain_root(Path(program).parent) is not None

    def build_root(self, scratch: Path, hidden_paths: Iterable[Path], host_programs: Iterable[str]) -> list[Mount]:
        assert self._etc_directory
        visible = self._visible + _select_outermost(_find_required_paths(host_programs), self._visible)
        links = [path for path in _SYSTEM_DIRECTORIES if path.is_symlink()]
        bound = [path for path in visible if path not in links and path.exists()]
        return [
            Mount("ro-bind", str(self._etc_directory), "/etc"),
            *(Mount("symlink", os.readlink(path), str(path)) for path in links),
            *(Mount("ro-bind", str(path), self.map_host_path(path)) for path in bound),
            *self._mask_paths([*hidden_paths, *list_private_paths(visible)], bound),
            *self._filter_pth_files(visible, scratch),
        ]

    def _mask_paths(self, paths: list[Path], visible: list[Path]) -> Iterator[Mount]:
        """Yield an empty mount over each of `paths` that is under one of `visible`."""
        for path in find_masked_paths(paths, visible):
            target = self.map_host_path(path)
            yield Mount("tmpfs", "", target) if path.is_dir() else Mount("ro-bind", "/dev/null", target)

    def _filter_pth_files(self, visible: list[Path], scratch: Path) -> Iterator[Mount]:
        """Drop invisible directories, such as editable installs, from `.pth` files: Python warns of each on stderr."""
        for path in (path for root in [*visible, Path("/usr/local")] for path in root.glob(_PTH_FILES)):
            with suppress(OSError):
                lines = path.read_text(errors="surrogateescape").splitlines()
                kept = [line for line in lines if not line.startswith("/") or is_under(line, visible)]
                if kept != lines and not path.is_symlink():
                    descriptor, copy = tempfile.mkstemp(dir=scratch)
                    with open(descriptor, "w", errors="surrogateescape") as file:
                        file.writelines(f"{line}\n" for line in kept)
                    yield Mount("ro-bind", copy, self.map_host_path(path))


def find_masked_paths(paths: Iterable[Path], visible: Iterable[Path]) -> Iterator[Path]:
    """Yield each existing one of `paths` as it appears under one of `visible`, descendants first."""
    roots = {root.resolve(): root for root in visible}
    for path in sorted({path.resolve() for path in paths if os.path.exists(path)}, reverse=True):
        for resolved_root in filter(path.is_relative_to, roots):
            yield roots[resolved_root] / path.relative_to(resolved_root)


def _read_version_managers() -> tuple[dict[str, str], dict[str, bytes]]:
    """Return the variables and HOME files that the asdf and mise shims on PATH need to find the default versions."""
    home, files = Path.home(), {}
    data_home = Path(os.environ.get("XDG_DATA_HOME") or home / ".local/share")
    defaults = {"ASDF_DATA_DIR": home / ".asdf", "MISE_DATA_DIR": data_home / "mise"}
    variables = {name: os.environ.get(name) or str(default) for name, default in defaults.items()}
    on_path = set(map(Path, os.get_exec_path()))
    variables = {name: directory for name, directory in variables.items() if Path(directory, "shims") in on_path}
    if variables:
        with suppress(OSError):
            files[".tool-versions"] = (home / ".tool-versions").read_bytes()
    if "MISE_DATA_DIR" in variables:
        with suppress(OSError):
            config = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "mise/config.toml").read_bytes()
            files[".config/mise/config.toml"] = b"".join(_MISE_TOOLS_TABLE.findall(config))
    return variables, files


def _write_etc(target: Path, user: User) -> None:
    target.mkdir()
    for source in (path for pattern in _ETC_PATTERNS for path in Path("/etc").glob(pattern)):
        copy = target / source.relative_to("/etc")
        copy.parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):
            if source.is_dir():
                shutil.copytree(source, copy, symlinks=True, ignore=_list_private_names, copy_function=shutil.copyfile)
            elif not _list_private_names(str(source.parent), [source.name]):
                shutil.copyfile(source, copy)
    generated_files = {
        "passwd": f"root:x:0:0::/root:/bin/sh\n{user.name}:x:{user.uid}:{user.gid}:Sandbox:{user.home}:/bin/bash\n"
        "nobody:x:65534:65534::/:/bin/false\n",
        "group": f"root:x:0:\n{user.name}:x:{user.gid}:\nnogroup:x:65534:\n",
        "hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
        "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
    }
    for name, text in generated_files.items():
        (target / name).write_text(text)


def _list_private_names(directory: str, names: list[str]) -> list[str]:
    return [name for name in names if not os.lstat(f"{directory}/{name}").st_mode & stat.S_IROTH]


def _is_too_broad(directory: Path) -> bool:
    home = Path.home().resolve()
    shared = ("/tmp", "/var", "/var/tmp", "/opt", "/home", "/etc", "/run", "/dev/shm")
    return home.is_relative_to(directory.resolve()) or directory == home / ".local" or str(directory) in shared


def find_toolchain_root(directory: Path) -> Path | None:
    """Return the root of the installation that contains `directory`, a directory of programs."""
    if "node_modules" in directory.parts:
        return Path(*directory.parts[: directory.parts.index("node_modules") + 1])
    if directory.is_relative_to("/opt") and len(directory.parts) > 2:
        return Path(*directory.parts[:3])
    root = directory.parent
    if directory.name in ("bin", "sbin", "shims", "condabin") and not _is_too_broad(root):
        return root if any(next(root.glob(marker), None) for marker in _TOOLCHAIN_MARKERS) else None
    return None


def is_installed(path: Path) -> bool:
    return is_under(path, _SYSTEM_DIRECTORIES) or find_toolchain_root(path.parent) is not None


def _find_required_paths(programs: Iterable[str]) -> list[Path]:
    """Return the installations of `programs` and, transitively, of the programs that they execute."""
    visited, pending = set(), set(programs)
    for _ in range(_MAX_EXEC_DEPTH):
        visited |= pending
        pending = {target for program in pending for target in find_exec_targets(program)} - visited
    by_directory = defaultdict(list)
    for program in visited:
        by_directory[os.path.dirname(program)].append(program)
    paths: list[Path] = []
    for directory, children in by_directory.items():
        if not is_under(directory, [*_SYSTEM_DIRECTORIES, "/etc"]):
            root = find_toolchain_root(Path(directory))
            paths += [root, *_find_base_python(root)] if root else map(Path, children)
    return paths


def find_exec_targets(program: str) -> list[str]:
    """Return the target of a symlink, or the programs that a script executes by absolute path."""
    with suppress(OSError):
        if os.path.islink(program):
            directory = os.path.realpath(os.path.dirname(program))
            return [os.path.normpath(os.path.join(directory, os.readlink(program)))]
        if os.path.isfile(program):
            with open(program, "rb", buffering=0) as file:
                header = file.read(1024)
            candidates = _EXEC_TARGET.findall(header) if header.startswith(b"#!") else []
            return [path for quoted in candidates if os.path.isfile(path := os.fsdecode(quoted.strip(b"'\"")))]
    return []


def _find_base_python(root: Path) -> list[Path]:
    """Return the base installation of the venv at `root`, whose `python` may be a copy instead of a symlink."""
    with suppress(OSError):
        homes = re.findall(r"(?m)^home *= *(/.*)", (root / "pyvenv.cfg").read_text(errors="surrogateescape"))
        return [base for home in homes if (base := find_toolchain_root(Path(home)))]
    return []


def find_toolchains(env: dict[str, str]) -> list[Path]:
    """Return the non-system paths that the programs on `env["PATH"]` need."""
    paths = [Path(value) for name, value in env.items() if name.endswith(("_ROOT", "_HOME", "_DIR", "GOROOT"))]
    programs = []
    for directory in map(Path, env["PATH"].split(":")):
        if not os.access(directory, os.R_OK) or not directory.is_dir() or _is_too_broad(directory):
            continue
        if not is_under(directory, _SYSTEM_DIRECTORIES):
            siblings = [] if _is_too_broad(directory.parent) else [directory.parent / "libexec"]
            paths += [root] if (root := find_toolchain_root(directory)) else [directory, *siblings]
        # A distribution's own programs need only system directories, and there are thousands.
        if not is_under(directory, _SYSTEM_DIRECTORIES) or directory.is_relative_to("/usr/local"):
            programs += [entry.path for entry in os.scandir(directory) if os.path.isfile(entry)]
    return _select_outermost([*paths, *_find_required_paths(programs)])


def _select_outermost(paths: Iterable[Path], visible: Iterable[Path] = _SYSTEM_DIRECTORIES) -> list[Path]:
    kept: list[Path] = []
    for path in sorted(set(paths)):
        usable = path.is_absolute() and os.path.exists(path) and not _is_too_broad(path)
        if usable and not is_under(path, [*visible, *kept]):
            kept.append(path)
    return kept


def list_private_paths(visible: list[Path]) -> list[Path]:
    """Return the worker's HOME, and the paths at which it or a toolchain in `visible` may keep credentials."""
    candidates = [os.environ.get(name) for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE")]
    children = [root / name for root in [*visible, Path("/usr/local")] for name in _CREDENTIAL_PATHS]
    return [Path.home(), *map(Path, filter(None, candidates)), *children]
