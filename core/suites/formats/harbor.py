"""Harbor's task format: mapping a directory with task.toml onto a `Task`."""

import os
import re
from dataclasses import replace
from itertools import dropwhile
from pathlib import Path
from typing import Any

from evalfleet.errors import UsageError
from evalfleet.network.hosts import parse_host
from evalfleet.records.harbor import (
    MAIN_SERVICE,
    Container,
    HarborTask,
    NetworkRule,
    SeparateVerifier,
    Step,
    StepVerifier,
    Template,
)
from evalfleet.records.task import GraderSpec, Include, Task, TaskLayout
from evalfleet.suites.base import LoadedTask, SuiteContext, TaskLoader, has_file
from evalfleet.suites.yaml_file import KeyPath
from evalfleet.text import sanitize_text
lazy from evalfleet.images.reference import parse_reference
lazy from evalfleet.suites.compose_file import COMPOSE_FILE, read_main_service
lazy from evalfleet.suites.harbor_config import (
    EnvironmentTable,
    StepTable,
    create_key_error,
    parse_task_toml,
    read_utf8_text,
)

_ENVIRONMENT, _DOCKERFILE = "environment", "Dockerfile"
_CANARY_COMMENT = re.compile(r"<!--.*canary.*-->|#.*canary.*", re.IGNORECASE)
# The other keys of a suite's `defaults` describe what task.toml and its directory already define.
_INHERITED_KEYS = {"timeout", "tags", "setup", "requires", "env", "allow_hosts", "shims"}


class HarborLoader:
    # The image holds the starting files, so `starting_files` names no directory.
    layout = TaskLayout(definition="task.toml", starting_files="task.toml", hidden_files="tests", solutions="solution")
    allows_single_task = True

    def is_task(self, directory: Path) -> bool:
        return has_file(directory, self.layout.definition) and not (directory / "task.yaml").exists()

    def load_task(self, directory: Path, context: SuiteContext) -> LoadedTask:
        reader = _TaskReader(directory, context, self.layout)
        includes = [_resolve_include(include, context.root) for include in context.defaults.include]
        return LoadedTask(reader.read_task(), includes, reader.create_error)


LOADER: TaskLoader = HarborLoader()


def _resolve_include(include: Include, root: Path) -> Include:
    source = root / os.path.expanduser(include.source)
    return include.model_copy(update={"source": str(source.resolve()), "name": include.name or source.name})


def _parse_variables(variables: dict[str, str]) -> dict[str, Template]:
    return {name: Template.parse_value(value) for name, value in variables.items()}


class _TaskReader:
    def __init__(self, directory: Path, context: SuiteContext, layout: TaskLayout) -> None:
        self.directory, self.resolved_directory = directory, directory.resolve()
        self.context, self.layout = context, layout
        if directory.is_symlink() and directory.readlink().is_absolute() and self.resolved_directory != context.root:
            raise UsageError(f"{directory}: only a relative symlink within the suite is uploaded; copy it in")
        if not self.resolved_directory.is_relative_to(context.root):
            raise UsageError(f"{directory}: this symlink points outside the suite and is not uploaded; copy it in")
        self.config = parse_task_toml(directory / layout.definition)
        self.service = read_main_service(directory / _ENVIRONMENT)
        self.unsupported = list(self.service.unsupported)

    def create_error(self, keys: KeyPath, message: str) -> UsageError:
        return create_key_error(self.directory / self.layout.definition, keys, message)

    def read_task(self) -> Task:
        config, environment, defaults = self.config, self.config.environment, self.context.defaults
        variables = self.service.env | environment.env
        templates = {name: template for name, template in _parse_variables(variables).items() if template.references}
        container = Container(**self._read_container(environment) | {"env": templates})
        steps = [self._read_step(table) for table in config.steps] or [self._read_step(None)]
        image, dockerfile = self._find_image()
        directory = self.resolved_directory.relative_to(self.context.root)
        is_copied = not any(self._has_file(f"{_ENVIRONMENT}/{name}") for name in (_DOCKERFILE, COMPOSE_FILE))
        task = Task(
            **{key: getattr(defaults, key) for key in _INHERITED_KEYS},
            name=self._read_name(),
            directory=str(directory),
            prompt=steps[0].prompt or self._read_instruction("instruction.md"),
            image=image,
            dockerfile=dockerfile,
            user=steps[0].user,
            workdir=environment.workdir or self.service.workdir,
            setup_timeout=environment.build_timeout_sec,
            keep_git_history=True,  # a task may be about its repository's unreachable commits
            graders=[GraderSpec(type="reward")],
            solutions=["reference"] if all(step.solution for step in steps) else [],
            layout=replace(self.layout, starting_files=_ENVIRONMENT) if is_copied else self.layout,
        )
        task.timeout = config.agent.timeout_sec or task.timeout
        task.tags = list(dict.fromkeys([*self._list_tags(), *task.tags]))
        task.env = task.env | {name: value for name, value in variables.items() if name not in templates}
        task.harbor = HarborTask(
            container=container,
            steps=steps,
            reward_strategy=config.multi_step_reward_strategy,
            solution_env=_parse_variables(config.solution.env),
            skills_directory=environment.skills_dir,
            mcp_servers=list({server.name: server for server in environment.mcp_servers}.values()),
            unsupported=list(dict.fromkeys(self.unsupported)),
        )
        return task

    def _has_file(self, path: str) -> bool:
        return (self.directory / path).is_file()

    def _read_name(self) -> str:
        name = self.config.task.name if self.config.task else self.directory.name or self.resolved_directory.name
        if not name or set(name) & set(",\n\t") or sanitize_text(name) != name:
            raise self.create_error(["task", "name"], "a task's name cannot contain a comma or a control character")
        return name

    def _list_tags(self) -> list[str]:
        metadata = self.config.metadata
        tags = [*(self.config.task.keywords if self.config.task else ())]
        for value in map(metadata.get, ("tags", "category", "difficulty")):
            tags += value if isinstance(value, list) else [value]
        return [part.strip() for tag in tags if isinstance(tag, str) for part in tag.split(",") if part.strip()]

    def _read_instruction(self, path: str) -> str:
        lines = read_utf8_text(self.directory / path).split("\n")
        uncommented = dropwhile(lambda line: _CANARY_COMMENT.fullmatch(line.strip()), lines)
        if instruction := "\n".join(dropwhile(lambda line: not line.strip(), uncommented)):
            return instruction
        raise UsageError(f"{self.directory / path}: the instruction is empty")

    def _find_image(self) -> tuple[str | None, str | None]:
        """Return the task's image reference and its Dockerfile, at most one of which is set."""
        if image := self.config.environment.docker_image or self.service.image:
            return self._check_reference(image), None
        if self._has_file(dockerfile := f"{_ENVIRONMENT}/{_DOCKERFILE}"):
            return None, dockerfile
        if self.unsupported:
            return None, None
        raise self.create_error(["environment"], f"the task has no image; set `docker_image` or add {dockerfile}")

    def _check_reference(self, image: str) -> str:
        try:
            parse_reference(image)
        except ValueError as error:
            raise self.create_error([], f"docker_image: {error}") from None
        return image

    def _read_container(self, table: EnvironmentTable) -> dict[str, Any]:
        """Return the fields of a `Container`."""
        features = {"Windows": table.os == "windows", "GPUs": bool(table.gpus), "TPUs": table.tpu is not None}
        self.unsupported += [feature for feature, is_required in features.items() if is_required]
        return {
            "env": _parse_variables(table.env),
            "network": self._select_network(table.network),
            **{key: getattr(table, key) for key in ("healthcheck", "cpus", "memory_mb", "storage_mb")},
        }

    def _select_network(self, *rules: NetworkRule | None) -> NetworkRule:
        """Return the first of `rules` that is set, with its hosts normalized."""
        rule, hosts = next(filter(None, rules)), []
        for host in rule.hosts:
            if re.fullmatch(r"[\da-fA-F:.]+/\d+", host):
                self.unsupported.append(f"an address range in allowed_hosts ({host})")
                continue
            try:
                parsed = parse_host(f"[{host}]" if re.fullmatch(r"[\da-fA-F.]*(:[\da-fA-F.]*){2,}", host) else host)
            except ValueError as error:
                raise self.create_error([], f"allowed_hosts: {error}") from None
            if parsed.port:  # it could open a service on the worker's loopback
                raise self.create_error([], f"allowed_hosts: '{host}' must be a host, with no scheme or port")
            hosts.append(str(parsed))
        return NetworkRule(mode=rule.mode, hosts=hosts)

    def _read_step(self, table: StepTable | None) -> Step:
        """`table` is None for a task without steps."""
        config = self.config
        prefix = f"steps/{table.name}/" if table else ""
        agent = table.agent if table else config.agent
        collect = [*config.verifier.collect, *(table.verifier.collect if table else ())]
        self._check_services([hook.service for hook in collect])
        solutions = (f"{parent}solution" for parent in (prefix, ""))
        solution = next((path for path in solutions if (self.directory / path).is_dir()), None)
        files = f"{prefix}workdir"
        return Step(
            name=table.name if table else "",
            prompt=self._read_instruction(f"{prefix}instruction.md") if table else None,
            timeout=agent.timeout_sec or config.agent.timeout_sec,
            user=agent.user or config.agent.user,
            network=self._select_network(agent.network, config.agent.network, config.environment.network),
            files=files if table and (self.directory / files).is_dir() else None,
            healthcheck=table.healthcheck if table else None,
            solution=solution if solution and self._has_script(f"{solution}/solve.sh") else None,
            collect=collect,
            verifier=self._read_verifier(table, prefix),
            min_rewards=table.min_reward if table else {},
        )

    def _read_verifier(self, step: StepTable | None, prefix: str) -> StepVerifier:
        shared = self.config.verifier
        own = step.verifier if step else shared
        environment, separate = self.config.environment, None
        if (own.environment_mode or shared.environment_mode) == "separate":
            environment = own.environment or shared.environment or environment
            image, dockerfile = self._find_verifier_image(own.environment, f"{prefix}tests")
            if not image and not dockerfile:
                image, dockerfile = self._find_verifier_image(shared.environment, "tests")
            artifacts = [*self.config.artifacts, *(step.artifacts if step else ())]
            self._check_services([artifact.service for artifact in artifacts])
            separate = SeparateVerifier(
                **self._read_container(environment),
                image=image,
                dockerfile=dockerfile,
                workdir=environment.workdir,
                artifacts=artifacts,
            )
        has_own_image = separate and (separate.image or separate.dockerfile)
        return StepVerifier(
            timeout=own.timeout_sec,  # as in Harbor, a step has the default, not the task's value
            user=own.user or shared.user,
            env=_parse_variables(shared.env | own.env),
            network=self._select_network(own.network, shared.network, environment.network),
            test_directories=[] if has_own_image else self._list_test_directories(prefix),
            separate=separate,
        )

    def _find_verifier_image(self, table: EnvironmentTable | None, tests: str) -> tuple[str | None, str | None]:
        if table and table.docker_image:
            return self._check_reference(table.docker_image), None
        if self._has_file(f"{tests}/{COMPOSE_FILE}"):
            self.unsupported.append("a Compose file for the verifier")
        return None, f"{tests}/{_DOCKERFILE}" if self._has_file(f"{tests}/{_DOCKERFILE}") else None

    def _list_test_directories(self, prefix: str) -> list[str]:
        directories = [path for path in dict.fromkeys(["tests", f"{prefix}tests"]) if (self.directory / path).is_dir()]
        if not any(self._has_script(f"{path}/test.sh") for path in reversed(directories)) and not self.unsupported:
            raise UsageError(f"{self.directory}: the task has no {prefix}tests/test.sh")
        for link in (link for path in directories for link in (self.directory / path).rglob("*") if link.is_symlink()):
            if not link.readlink().is_absolute() and not link.resolve().is_relative_to(self.context.root):
                raise UsageError(f"{link}: this symlink points outside the suite and would break; copy its target in")
        return directories

    def _has_script(self, path: str) -> bool:
        """Return whether the script `path` exists. Raise `UsageError` if a shell could not run it."""
        if not self._has_file(path):
            return False
        with (self.directory / path).open("rb") as file:
            first_line = file.readline(4096)
        if first_line.endswith(b"\r\n") or first_line.startswith((b"\xef\xbb\xbf", b"\xff\xfe")):
            raise UsageError(
                f"{self.directory / path}: bash cannot run a script with Windows line endings or a byte-order mark; "
                "save it as plain UTF-8 with LF endings"
            )
        return True

    def _check_services(self, names: list[str | None]) -> None:
        self.unsupported += [f"the Compose service `{name}`" for name in names if name not in (None, MAIN_SERVICE)]
