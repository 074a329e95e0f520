"""Instrumentation of an attempt: its port, and the shims for the task's `shims`."""

import os
import re
import shlex
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from evalfleet.records.cli_log import SHIM_LIST, get_shim_directory
from evalfleet.store import layout
from evalfleet.workers.agents.base import Attempt
from evalfleet.workers.shims.recorder import BLOCK_PIPE, INTERPRETER, WAIT_DIRECTORY, WAKE_PIPE, record_calls
lazy from evalfleet.graders.dev_loop.preset import AddressOption, DevLoopPreset, format_port_variable
lazy from evalfleet.graders.types.dev_loop import find_preset
lazy from evalfleet.network.ports import LOOPBACK_ADDRESS, choose_port

_SHIM_BODY = re.sub(r"(?m)^\s*#.*\n", "", Path(__file__).with_name("shim.sh").read_text())
# `${url}` and `{{url}}` belong to code that the prompt quotes.
_URL_PLACEHOLDER = re.compile(r"(?<![${])\{url\}")


def _build_shim_script(tool: str, directory: str, preset: DevLoopPreset | None, port: str) -> str:
    """`directory` is the path of the shims inside the sandbox, and `port` is the value of PORT."""
    settings = {"tool": tool, "directory": directory, "interpreter": INTERPRETER}
    settings |= {"wake_pipe": WAKE_PIPE, "block_pipe": BLOCK_PIPE, "wait_directory": WAIT_DIRECTORY}
    test, address, before = "false", preset and preset.address, preset.before.get(tool, "") if preset else ""
    if address and address.command.split()[0] == tool:
        settings |= {"option": address.option, "address": port}
        test = _build_missing_address_test(address)
    lines = [f"_sh_{name}={shlex.quote(value)}" for name, value in settings.items()]
    functions = f"_sh_lacks_address() {{ {test}; }}", f"_sh_before() {{ :\n{before}\n}}"
    return "\n".join([f"#!{INTERPRETER}", *lines, *functions, _SHIM_BODY])


def _build_missing_address_test(address: AddressOption) -> str:
    """Return shell code that succeeds if the arguments start with `address.command` and contain no address option."""
    words = address.command.split()[1:]
    prefix = "".join(f'[ "${{{index}}}" = {shlex.quote(word)} ] || return; ' for index, word in enumerate(words, 1))
    options = "|".join(shlex.quote(option) for option in (address.option, *address.unless))
    return f"{prefix}for _sh_word do case ${{_sh_word%%=*}} in {options}) return 1 ;; esac; done"


def instrument_attempt(attempt: Attempt) -> AbstractContextManager[None]:
    """Give `attempt` the port and shims that its task needs. Return a context manager that records the calls."""
    sandbox, task, preset = attempt.sandbox, attempt.task, None
    has_placeholder = not task.harbor and _URL_PLACEHOLDER.search(attempt.prompt)
    if has_placeholder or any(grader.type == "dev-loop" for grader in task.graders):
        preset, port = find_preset(task, attempt.context.suite), choose_port(task.env)
        attempt.prompt = _URL_PLACEHOLDER.sub(f"http://{LOOPBACK_ADDRESS}:{port}", attempt.prompt)
        sandbox.env["PORT"] = format_port_variable(preset, port)
    if not task.shims:
        return nullcontext()
    directory = sandbox.spec.scratch / "run/bin"
    directory.mkdir(parents=True)
    sandbox_directory = sandbox.mount_path(directory, get_shim_directory(sandbox.workspace_path))
    for tool in task.shims:
        (directory / tool).write_text(_build_shim_script(tool, sandbox_directory, preset, sandbox.env.get("PORT", "")))
        (directory / tool).chmod(0o755)
    sandbox.prepend_path(sandbox_directory)
    (attempt.evidence_directory / SHIM_LIST).write_text("\n".join([*task.shims, ""]))
    log_path, agent = (
        attempt.evidence_directory / layout.CLI_LOG,
        os.path.basename(attempt.options.agent_bin or attempt.arm.agent),
    )
    return record_calls(directory, sandbox_directory, log_path, tools=task.shims, agent=agent, sandbox=sandbox)
