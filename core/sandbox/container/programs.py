"""Running the worker's programs in an image, which may lack their interpreter, libraries or C library.

An installation is mounted read-only under `HOST_ROOT`. If the image cannot load an executable, a copy whose loader and
library path point under `HOST_ROOT` is mounted over it. No variable is set, so the image's own programs are unaffected.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sysconfig
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from evalfleet.environments.host import find_exec_targets, find_masked_paths, find_toolchain_root, list_private_paths
from evalfleet.errors import HarnessError

HOST_ROOT = "/run/host"
_SHELLS = ("sh", "bash", "dash")
_PYTHON_NAME = re.compile(r"python[\d.]*t?")
_PATH_QUERIES = {"python": ("-Ic", "import sys; print(sys.executable)"), "node": ("-p", "process.execPath")}
_SHIM_EXECUTABLES = ("mise", "volta-shim", "snap")
# What pip and uv write where the interpreter's path does not fit in a #! line.
_PIP_LAUNCHER = b"\n'''exec' "
_LIBRARY_LINE = re.compile(r"(?m)^\s*(\S+) => (/.*) \(0x")

type CachedDirectoryGetter = Callable[[str, Callable[[Path], object]], Path]


@dataclass
class ProgramMounter:
    mount_path: Callable[[Path, str], object]
    """Mounts a host path read-only."""
    get_cached_directory: CachedDirectoryGetter
    can_load: Callable[[str, str], bool]
    """Returns whether the image has the given loader, and every library of the given executable."""
    hidden_paths: tuple[Path, ...]

    def mount_program(self, program: Path) -> list[str]:
        """Mount `program` with what it needs, and return the start of the argv that runs it."""
        program = _resolve_shim(program)
        if not (interpreter := read_interpreter(program)):
            return [self._mount_executable(program, with_installation=True)]
        targets = find_exec_targets(str(program.resolve())) if os.path.basename(interpreter[0]) in _SHELLS else []
        targets = [target for target in targets if os.path.basename(target) not in (*_SHELLS, "env")]
        if targets and _PIP_LAUNCHER in program.read_bytes()[:100]:
            interpreter = targets[:1]
        elif targets:
            raise HarnessError(
                f"{program} runs {targets[0]} by its path on the worker, so it cannot run in an image; "
                f"put the directory of the real `{program.name}` first on the worker's PATH"
            )
        script = self._mount_installation(program.resolve())
        return [*self.mount_interpreter(interpreter), script]

    def mount_interpreter(self, argv: list[str]) -> list[str]:
        """Return a script's interpreter `argv`, changed to run the worker's. A shell is the image's."""
        if (name := os.path.basename(argv[0])) in _SHELLS:
            return [name, *argv[1:]]
        if not (path := shutil.which(argv[0]) or shutil.which(name)):
            return argv
        return [self._mount_executable(_resolve_shim(Path(path)), with_installation=False), *argv[1:]]

    def _mount_installation(self, program: Path) -> str:
        root = find_toolchain_root(program.parent) or program
        self.mount_path(root, f"{HOST_ROOT}{root}")
        masks = self.get_cached_directory("empty", _create_masks)
        for path in reversed(_list_masked_paths(root, self.hidden_paths)):
            self.mount_path(masks / ("directory" if path.is_dir() else "file"), f"{HOST_ROOT}{path}")
        return f"{HOST_ROOT}{program}"

    def _mount_executable(self, program: Path, *, with_installation: bool) -> str:
        executable, is_python = program.resolve(), bool(_PYTHON_NAME.fullmatch(program.name))
        target = f"{HOST_ROOT}{executable}"
        if with_installation or is_python:
            self._mount_installation(executable)
        else:
            self.mount_path(executable, target)
        status = executable.stat()
        revision = f"{executable}:{status.st_ino}:{status.st_size}:{status.st_mtime_ns}"
        # Python loads further libraries with its modules, so a check of its executable proves little.
        if (linkage := _read_linkage(executable, revision)) and (
            is_python or not self.can_load(linkage.loader, target)
        ):
            self._mount_relinked_copy(executable, linkage, revision)
        is_venv = is_python and (program.parent.parent / "pyvenv.cfg").is_file()
        return self._mount_venv(program.parent.parent.resolve(), target) if is_venv else target

    def _mount_relinked_copy(self, executable: Path, linkage: _Linkage, revision: str) -> None:
        for directory in linkage.directories:
            self.mount_path(directory, f"{HOST_ROOT}{directory}")
        name = f"program-{hashlib.sha256(f'{revision}:{linkage.directories}'.encode()).hexdigest()[:32]}"
        directory = self.get_cached_directory(name, lambda directory: _relink(executable, linkage, directory / "copy"))
        self.mount_path(directory / "copy", f"{HOST_ROOT}{executable}")

    def _mount_venv(self, venv: Path, python: str) -> str:
        """Return the Python of an equivalent of `venv`, whose absolute paths are valid in the image."""

        def populate(directory: Path) -> None:
            (directory / "bin").mkdir()
            (directory / "bin/python").symlink_to(python)
            (directory / "lib").symlink_to(f"{HOST_ROOT}{venv}/lib")
            config = (venv / "pyvenv.cfg").read_text(errors="surrogateescape")
            config = re.sub(r"(?m)^home *=.*", lambda _: f"home = {os.path.dirname(python)}", config)
            (directory / "pyvenv.cfg").write_text(config, errors="surrogateescape")

        self._mount_installation(venv / "bin/python")
        name = f"venv-{hashlib.sha256(os.fsencode(f'{venv}:{python}')).hexdigest()[:16]}"
        self.mount_path(self.get_cached_directory(name, populate), f"/run/{name}")
        return f"/run/{name}/bin/python"


def read_interpreter(program: Path) -> list[str]:
    """Return the interpreter of the script `program` with its options, without `env`; [] if it is not a script."""
    with suppress(OSError), program.open("rb") as file:
        if (line := file.readline(1024)).startswith(b"#!") and (words := os.fsdecode(line[2:]).split()):
            if os.path.basename(words[0]) == "env":
                return words[next((i for i, word in enumerate(words) if i and not re.match(r"-|\w+=", word)), 0) :]
            return words
    return []


@lru_cache(maxsize=64)
def _resolve_shim(program: Path) -> Path:
    """Return the interpreter that `program` starts, if it is a version manager's shim for Python or Node."""
    query = _PATH_QUERIES.get("python" if _PYTHON_NAME.fullmatch(program.name) else program.name)
    if not query or not (read_interpreter(program) or program.resolve().name in _SHIM_EXECUTABLES):
        return program
    result = subprocess.run([program, *query], cwd="/", stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode:
        raise HarnessError(f"{program} does not start on the worker: {result.stderr.strip()}")
    return Path(result.stdout.strip())


def _create_masks(directory: Path) -> None:
    (directory / "directory").mkdir()
    (directory / "file").touch()


@lru_cache(maxsize=64)
def _list_masked_paths(root: Path, hidden_paths: tuple[Path, ...]) -> list[Path]:
    paths = list(find_masked_paths([*hidden_paths, *list_private_paths([root])], [root]))
    return [path for path in paths if not any(parent in paths for parent in path.parents)]


@dataclass(frozen=True)
class _Linkage:
    loader: str
    libraries: dict[str, Path]

    @property
    def directories(self) -> list[Path]:
        """In search order. The system's is last, since an installation's own libraries override it."""
        system = Path(self.loader).resolve().parent
        own = dict.fromkeys(path.parent.resolve() for path in self.libraries.values())
        return [*(directory for directory in own if directory != system), system]


@lru_cache(maxsize=64)
def _read_linkage(executable: Path, revision: str) -> _Linkage | None:
    """Return None for a static executable."""
    if not (loader := _run_patchelf(["--print-interpreter", executable], check=False)):
        return None
    listing = subprocess.run([loader, "--list", executable], env={}, capture_output=True, text=True).stdout
    libraries = {name: Path(path) for name, path in _LIBRARY_LINE.findall(listing) if not name.startswith("/")}
    return _Linkage(loader, libraries)


def _relink(executable: Path, linkage: _Linkage, copy: Path) -> None:
    shutil.copyfile(executable, copy)
    copy.chmod(0o755)
    # Each library becomes a direct dependency, since one with a RUNPATH of its own would search the image's.
    indirect = linkage.libraries.keys() - _run_patchelf(["--print-needed", copy]).split()
    for name in sorted(indirect):
        _run_patchelf(["--add-needed", name, copy])
    _run_patchelf(["--force-rpath", "--set-rpath", ":".join(f"{HOST_ROOT}{d}" for d in linkage.directories), copy])
    _run_patchelf(["--set-interpreter", f"{HOST_ROOT}{os.path.realpath(linkage.loader)}", copy])


def _run_patchelf(arguments: Iterable[str | Path], *, check: bool = True) -> str:
    if not (program := shutil.which("patchelf", path=f"{sysconfig.get_path('scripts')}:{os.environ.get('PATH', '')}")):
        raise HarnessError("running the worker's programs in an image needs patchelf; run `pip install patchelf`")
    result = subprocess.run([program, *arguments], capture_output=True, text=True)
    if check and result.returncode:
        raise HarnessError(f"cannot adapt a program to the image: {result.stderr.strip()}")
    return result.stdout.strip()
