"""--agent-dir: uploading a `command` agent's directory, and pointing its argv at the copy."""

import os
from pathlib import Path

from evalfleet.errors import UsageError
from evalfleet.producer.bundles.uploader import BundleUploader
from evalfleet.records.plan import RunOptions
from evalfleet.records.task import Include
from evalfleet.workers.agents.launch_probe import find_script_index

_PLACEHOLDER = "{agent_dir}"
_INCLUDE_NAME = ".agent"


def upload_agent_directory(uploader: BundleUploader, options: RunOptions, suite_root: Path) -> RunOptions:
    """Return `options` with `agent_dir` among its includes, and with paths in it that a worker can resolve."""
    argv, arguments = list(options.agent_cmd or []), options.agent_args
    if options.agent_dir is None:
        if any(_PLACEHOLDER in word for word in (*argv, *arguments)):
            raise UsageError(f"the agent's command uses {_PLACEHOLDER}; give that directory with --agent-dir")
        return options
    directory = Path(options.agent_dir).resolve()
    if not argv:  # no arm runs a `command` agent
        return options
    if not directory.is_dir():
        raise UsageError(f"--agent-dir {options.agent_dir} is not a directory")
    if suite_root.resolve().is_relative_to(directory):
        raise UsageError(
            f"--agent-dir {options.agent_dir} contains the suite, whose hidden files and solutions the agent could "
            "then read; move the agent into a directory of its own"
        )
    for index in {0, find_script_index(argv) or 0}:
        argv[index] = _locate_program(argv[index], directory, is_executable=index == 0)
    texts = [*argv, *arguments, *options.env.values()]
    if not any(_PLACEHOLDER in text for text in texts):
        raise UsageError(f"--agent-dir: --agent-cmd names nothing in it; write a path such as {_PLACEHOLDER}/agent.py")
    include = Include.model_validate({"from": str(directory), "as": _INCLUDE_NAME})
    return options.replace(
        shipped=[*options.shipped, uploader.upload_include(include, keep_git_history=False)],
        agent_cmd=[word.replace(_PLACEHOLDER, f"{{include}}/{_INCLUDE_NAME}") for word in argv],
        agent_args=[word.replace(_PLACEHOLDER, f"{{include}}/{_INCLUDE_NAME}") for word in arguments],
        env={name: text.replace(_PLACEHOLDER, f"$INCLUDE/{_INCLUDE_NAME}") for name, text in options.env.items()},
    )


def _locate_program(word: str, directory: Path, *, is_executable: bool) -> str:
    """Return `word`, the program or its script, relative to the placeholder if it is a file in `directory`."""
    if word.startswith(f"{_PLACEHOLDER}/") and word.split() == [word]:
        path = directory / word.removeprefix(f"{_PLACEHOLDER}/")
        if not path.exists():
            raise UsageError(f"--agent-cmd names {word}, but {path} does not exist")
    elif os.path.isfile(word) and ("/" in word or not is_executable):
        if not (path := Path(word).parent.resolve() / Path(word).name).is_relative_to(directory):
            return word
    else:
        return word
    if is_executable and not os.access(path, os.X_OK):
        raise UsageError(f"{path} is not executable; run chmod +x on it")
    return f"{_PLACEHOLDER}/{path.relative_to(directory)}"
