"""The task.yaml format: parsing a task directory, applying the suite's defaults and validating the result."""

import logging
import os
import re
from pathlib import Path

from evalfleet.errors import UsageError, format_unknown_name_error
from evalfleet.records.task import DEFAULT_LAYOUT, GraderSpec, Include, Task, TaskFile, TaskKeys
from evalfleet.suites.base import VERIFY, GraderCheck, LoadedTask, SuiteContext, TaskLoader, has_file
from evalfleet.suites.yaml_file import KeyPath, YamlFile
from evalfleet.text import sanitize_text
lazy from evalfleet.images.reference import parse_reference

logger = logging.getLogger(__name__)
# Matches the path in "$(dirname "$0")/../../lib/check.sh", outside a comment.
_PARENT_SCRIPT = re.compile(rb"(?m)^[^#\n]*?[^.]/(\.\./[\w./-]+\.(?:sh|bash|py|[cm]?js|ts|rb))\b")


class TaskYamlLoader:
    layout = DEFAULT_LAYOUT
    allows_single_task = False

    def is_task(self, directory: Path) -> bool:
        return has_file(directory, self.layout.definition)

    def load_task(self, directory: Path, context: SuiteContext) -> LoadedTask:
        reader = _TaskReader(directory, context)
        return LoadedTask(reader.read_task(context.check_grader), reader.read_includes(), reader.create_error)


LOADER: TaskLoader = TaskYamlLoader()


class _TaskReader:
    def __init__(self, directory: Path, context: SuiteContext) -> None:
        self.root, self.directory, self.suite_yaml = context.root, directory, context.suite_yaml
        self.resolved_directory = directory.resolve()
        self.file = YamlFile(directory / "task.yaml")
        own, defaults = self.file.parse(TaskFile), context.defaults
        self.inherited_keys = defaults.model_fields_set - own.model_fields_set
        if own.prompt or own.prompt_file:
            self.inherited_keys -= {"prompt", "prompt_file"}
        if own.image or own.dockerfile:
            self.inherited_keys -= {"image", "dockerfile"}
        self.keys = own.model_copy(update={key: getattr(defaults, key) for key in self.inherited_keys})

    def create_error(self, keys: KeyPath, message: str) -> UsageError:
        if self.suite_yaml and keys and keys[0] in self.inherited_keys:
            return self.suite_yaml.create_error(["defaults", *keys], f"{message} (for {self.directory.name})")
        return self.file.create_error(keys, message)

    def _resolve_path(self, key: str, path: str) -> Path:
        """Resolve `path` against the task's directory or, if `key` is from suite.yaml, against the suite's."""
        own = self.directory / os.path.expanduser(path)
        shared = self.root / path
        return (shared if key in self.inherited_keys and not own.exists() and shared.exists() else own).resolve()

    def read_task(self, check_grader: GraderCheck) -> Task:
        self._check_files()
        self._check_hidden_links()
        name = self.keys.name or self.directory.name
        if set(name) & set(",\n\t") or sanitize_text(name) != name:
            raise self.create_error(["name"], "a task's name cannot contain a comma or a control character")
        task = Task(
            **{key: getattr(self.keys, key) for key in TaskKeys.model_fields},
            directory=str(self.resolved_directory.relative_to(self.root)),
            solutions=self._list_solutions(),
        )
        task.name, task.prompt, task.repo = name, self._read_prompt(), self._resolve_shared_repo()
        self._check_image()
        task.dockerfile = self._resolve_dockerfile()
        task.graders = self._read_graders(check_grader)
        self._check_expect_fail(task)
        return task

    def _check_files(self) -> None:
        layout = DEFAULT_LAYOUT
        solutions = sorted(self.directory.glob(f"{layout.solutions}/*"))
        parts = [
            self.directory / name for name in (layout.starting_files, layout.hidden_files, layout.solutions, VERIFY)
        ]
        for path in parts[:-1]:
            if path.is_file():
                raise UsageError(f"{path} must be a directory")
        for path in [self.directory, *filter(os.path.lexists, parts), *solutions]:
            if path.is_symlink() and not os.path.exists(path):
                raise UsageError(f"{path}: broken symlink; fix it or remove it")
            if not self._is_uploadable(path):
                raise UsageError(f"{path}: only a relative symlink within the suite is uploaded; copy it in")
            if path.suffix == ".sh" and path.is_file():
                self._check_script(path)
            elif path.suffix == ".patch" and path.is_file() and not path.with_suffix(".sh").is_file():
                _check_patch(path)

    def _check_script(self, path: Path) -> None:
        script = path.read_bytes()
        if script.partition(b"\n")[0].endswith(b"\r") or script.startswith((b"\xef\xbb\xbf", b"\xff\xfe")):
            raise UsageError(
                f"{path}: sh cannot run a script with Windows line endings or a byte-order mark; "
                "save it as plain UTF-8 with LF endings"
            )
        for relative_path in _PARENT_SCRIPT.findall(script) if b"/../" in script else ():
            called_script = Path(os.path.realpath(path.parent / relative_path.decode()))
            if os.path.isfile(called_script) and not called_script.is_relative_to(self.root):
                raise UsageError(
                    f"{path} calls {called_script}, which is outside the suite and is not uploaded; "
                    "use a directory that contains both as the suite, or copy it in"
                )

    def _is_uploadable(self, path: Path) -> bool:
        if path.is_symlink():
            return not path.readlink().is_absolute() and path.resolve().is_relative_to(self.root)
        return self.resolved_directory.is_relative_to(self.root)

    def _check_hidden_links(self) -> None:
        """Reject a symlink out of hidden/: copied into a workspace, it would be broken and fail every trial."""
        hidden = (self.directory / DEFAULT_LAYOUT.hidden_files).resolve()
        if not hidden.is_dir():
            return
        for link in filter(Path.is_symlink, hidden.rglob("*")):
            is_outside = not link.readlink().is_absolute() and not Path(os.path.realpath(link)).is_relative_to(hidden)
            if (is_outside or link.readlink().is_relative_to(self.root)) and os.path.exists(link):
                raise UsageError(f"{link}: this symlink points outside hidden/ and would break; copy its target in")

    def _list_solutions(self) -> list[str]:
        paths = sorted(self.directory.glob(f"{DEFAULT_LAYOUT.solutions}/*"))
        files = [path for path in paths if not path.is_dir()]
        _warn_of_unused_files(files)
        names = {path.stem for path in files if path.suffix in (".sh", ".patch")}
        return sorted(names | {path.name for path in paths if path.is_dir()})

    def _read_prompt(self) -> str:
        prompt = self.keys.prompt
        if self.keys.prompt_file:
            if prompt:
                raise self.create_error(["prompt_file"], "give `prompt` or `prompt_file`, not both")
            try:
                prompt = self._resolve_path("prompt_file", self.keys.prompt_file).read_text(encoding="utf-8-sig")
            except (OSError, UnicodeDecodeError) as error:
                raise self.create_error(["prompt_file"], f"cannot be read as UTF-8 text: {error}") from None
            if "\0" in prompt:
                raise self.create_error(["prompt_file"], "contains a NUL character; save it as UTF-8 text")
        if not prompt.strip():
            raise self.create_error([], "the task has no prompt; add `prompt` or `prompt_file`")
        return prompt

    def _check_image(self) -> None:
        if self.keys.image and self.keys.dockerfile:
            raise self.create_error(["dockerfile"], "give `image` or `dockerfile`, not both")
        for key in () if self.keys.image or self.keys.dockerfile else ("workdir", "user"):
            if getattr(self.keys, key) and key not in self.inherited_keys:
                raise self.create_error([key], "applies only to a task that has `image` or `dockerfile`")
        if self.keys.image:
            try:
                parse_reference(self.keys.image)
            except ValueError as error:
                raise self.create_error(["image"], str(error)) from None

    def _resolve_dockerfile(self) -> str | None:
        if self.keys.dockerfile is None:
            return None
        dockerfile = self._resolve_path("dockerfile", self.keys.dockerfile)
        if not dockerfile.is_file() or not dockerfile.is_relative_to(self.root):
            raise self.create_error(["dockerfile"], f"{self.keys.dockerfile} is not a file in the suite")
        return os.path.relpath(dockerfile, self.resolved_directory)

    def _resolve_shared_repo(self) -> str | None:
        if self.keys.repo is None:
            if self.keys.repo_setup:
                raise self.create_error(["repo_setup"], "there is no shared `repo` to run it on; use `setup`")
            return None
        repo = self._resolve_path("repo", self.keys.repo)
        if not repo.is_dir() or not repo.is_relative_to(self.root):
            raise self.create_error(["repo"], f"{self.keys.repo} is not a directory in the suite")
        if self.resolved_directory.is_relative_to(repo) or (repo / "task.yaml").exists():
            raise self.create_error(["repo"], f"{self.keys.repo} contains a task, so the agent would see its graders")
        return str(repo.relative_to(self.root))

    def _read_graders(self, check_grader: GraderCheck) -> list[GraderSpec]:
        graders = self.keys.graders
        if not graders:
            if not (self.directory / VERIFY).is_file():
                raise self.create_error([], f"the task has no grader; add {VERIFY} beside this file, or `graders`")
            return [GraderSpec(type="verify")]
        for index, grader in enumerate(graders):
            if any(grader.id == earlier.id for earlier in graders[:index]):
                raise self.create_error(["graders", index], f"two graders have the id '{grader.id}'; give each its own")
            if problem := check_grader(grader, self.resolved_directory, self.root):
                raise self.create_error(["graders", index, *problem[0]], problem[1])
        if not any(grader.gating for grader in graders):
            raise self.create_error(["graders"], "no grader is gating, so every trial would pass")
        return graders

    def _check_expect_fail(self, task: Task) -> None:
        ids = [grader.id for grader in task.graders]
        for solution, graders in task.expect_fail.items():
            key_path = ["expect_fail", solution]
            if solution not in task.solutions:
                raise self.create_error(key_path, format_unknown_name_error("solution", solution, task.solutions))
            if not graders:
                raise self.create_error(key_path, f"name the graders that must catch it, from: {', '.join(ids)}")
            for grader in graders:
                if grader not in ids:
                    raise self.create_error(key_path, format_unknown_name_error("grader", grader, ids))

    def read_includes(self) -> list[Include]:
        includes: dict[str, Include] = {}
        for index, include in enumerate(self.keys.include):
            name = include.name or Path(include.source).name
            if name in includes or name in ("", ".."):
                raise self.create_error(["include", index], f"'{name}' is a duplicate or invalid name; set `as`")
            source = str(self._resolve_path("include", include.source))
            includes[name] = include.model_copy(update={"source": source, "name": name})
        return list(includes.values())


def _check_patch(path: Path) -> None:
    patch = path.read_bytes()
    # A patch of a CRLF file has CR on the file's own lines, but never on its headers.
    if patch.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")) or re.search(
        rb"(?m)^(diff --git|\+\+\+) .*\r\n(index|@@) ", patch
    ):
        raise UsageError(
            f"{path}: git cannot apply a patch that was saved with Windows line endings or a byte-order mark; "
            "write it with `git diff --binary --output=FILE`"
        )


def _warn_of_unused_files(files: list[Path]) -> None:
    """Name each of `files`, those directly in solutions/, that is not a solution and that no script refers to."""
    scripts = {path.stem: path.read_text(errors="replace") for path in files if path.suffix == ".sh"}
    for path in files:
        if path.suffix == ".patch":
            if path.stem in scripts and ".patch" not in scripts[path.stem]:
                logger.warning("%s is not applied, because %s.sh exists; apply it in that script.", path, path.stem)
        elif path.suffix != ".sh" and path.name[0] != "." and not any(path.name in text for text in scripts.values()):
            logger.warning("%s is ignored: a solution is NAME.patch, NAME.sh or a directory NAME/.", path)
