"""An abstract interpreter that traces a script through control flow, functions, wrappers and nested shells."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from evalfleet.graders.shell import syntax
from evalfleet.graders.shell.commands import SHELLS, UNKNOWN, SimpleCommand, resolve_path, split_options, unwrap_command
from evalfleet.graders.shell.expansion import Expander, Variables, predict_output
from evalfleet.graders.shell.parser import Parser
from evalfleet.graders.shell.syntax import Node

Status = bool | None
"""Whether a command succeeds, or None if that is known only at run time."""
KnownOutput = Callable[[SimpleCommand], str | None]
"""Returns a command's stdout if the caller knows it, else None."""

_CONSTANT_STATUSES: dict[str, Status] = {"true": True, ":": True, "false": False}
# The work budget for loops and functions, in addition to one step per character of the script.
_EXTRA_STEPS = 5_000
_MAX_PATH_ENTRIES = 8
# Not a valid variable name, so it cannot collide with one.
_DIRECTORY_STACK = "dirs stack"


class ControlFlowError(Exception):
    """Raised for `exit`, `return`, `break` and `continue`, with the builtin's name as its argument."""


@dataclass(eq=False)
class Fork:
    output_length: int
    """The length of `ShellState.output` at the branch point."""


@dataclass
class ShellState:
    variables: Variables
    functions: ChainMap[str, Node] = field(default_factory=ChainMap)
    executed: list[SimpleCommand] = field(default_factory=list)
    output: list[str] = field(default_factory=list)
    stdin: str | None = None
    inputs: list[str] = field(default_factory=list)
    """Files redirected with `<` that no command has read yet."""
    branches: tuple[tuple[Fork, int], ...] = ()
    may_break: bool = False
    """Whether the innermost loop can terminate early."""
    steps_left: int = 0
    """The remaining work budget, which bounds loops, recursion and expansion."""

    @property
    def cwd(self) -> str:
        return " ".join(self.variables["PWD"])

    def charge_budget(self, character_count: int) -> bool:
        if is_within_budget := self.steps_left > character_count // 100:
            self.steps_left -= character_count // 100
        return is_within_budget

    @contextmanager
    def enter_subshell(self) -> Iterator[None]:
        outer = self.variables, self.functions, self.stdin
        self.variables, self.functions = self.variables.new_child(), self.functions.new_child()
        try:
            with suppress(ControlFlowError):
                yield
        finally:
            self.variables, self.functions, self.stdin = outer

    @contextmanager
    def override_variables(self, values: dict[str, list[str]]) -> Iterator[None]:
        previous = {name: self.variables.get(name, [UNKNOWN]) for name in values}
        self.variables.update(values)
        try:
            yield
        finally:
            self.variables.update(previous)

    @contextmanager
    def enter_branch(self, fork: Fork, arm: int) -> Iterator[None]:
        """Enter `arm` of `fork`. Keep only the first arm's output that is non-empty, as in `$(which a || echo b)`."""
        outer = self.branches, self.output
        self.branches = (*self.branches, (fork, arm))
        if arm and any(self.output[fork.output_length :]):
            self.output = []
        try:
            yield
        finally:
            self.branches, self.output = outer


def _run_cd(state: ShellState, words: list[str]) -> Status:
    name, cwd, variables = words[0], state.cwd, state.variables
    target = (split_options(words[1:])[1] or variables["HOME"] or [UNKNOWN])[0]
    stack = variables.get(_DIRECTORY_STACK, [])
    if name == "popd":
        target, variables[_DIRECTORY_STACK] = (stack or [cwd])[0], stack[1:]
    elif name == "pushd":
        variables[_DIRECTORY_STACK] = [cwd, *stack[:100]]
    elif target == "-":
        target = "".join(variables.get("OLDPWD", [cwd]))
    variables.update({"OLDPWD": [cwd], "PWD": [resolve_path(cwd, target)[:4096]]})
    return True


def _raise_control_flow(state: ShellState, words: list[str]) -> Status:
    state.may_break |= words[0] != "continue"
    raise ControlFlowError(words[0])


def _run_set(state: ShellState, words: list[str]) -> Status:
    operands = _split_shell_options(words[1:])[1]
    if operands or "--" in words:
        state.variables["@"] = [state.variables["@"][0], *operands]
    return True


def _run_shift(state: ShellState, words: list[str]) -> Status:
    name, *arguments = state.variables["@"]
    count = "".join(words[1:])
    state.variables["@"] = [name, *arguments[int(count[:9]) if count.isdecimal() else 1 :]]
    return None


def _split_shell_options(arguments: list[str]) -> tuple[dict[str, str], list[str]]:
    """Return the options and operands of `set` or `sh`, where `+e` is also an option."""
    arguments = [f"-{word[1:]}" if word[:2] in ("+o", "+e", "+x", "+u") else word for word in arguments]
    pairs, operands = split_options(arguments, ("-o", "-O", "--rcfile", "--init-file"))
    return dict(pairs), operands


_BUILTINS: dict[str, Callable[[ShellState, list[str]], Status]] = {
    **dict.fromkeys(("cd", "pushd", "popd"), _run_cd),
    **dict.fromkeys(("exit", "return", "break", "continue"), _raise_control_flow),
    "set": _run_set,
    "shift": _run_shift,
}


def _negate_status(status: Status) -> Status:
    return None if status is None else not status


class Interpreter:
    """A shell whose working directory and variables persist between calls to `run_script`."""

    def __init__(self, cwd: str, known_output: KnownOutput = lambda command: None) -> None:
        variables = {"PWD": [cwd], "HOME": [f"{UNKNOWN}home"], "SHELL": ["bash"], "@": ["bash"]}
        self._state = ShellState(ChainMap(variables))
        self._root, self._known_output = cwd, known_output

    @property
    def cwd(self) -> str:
        return self._state.cwd

    def run_script(self, script: str) -> list[SimpleCommand]:
        state = self._state
        state.executed, state.output, state.steps_left = [], [], len(script) + _EXTRA_STEPS
        with suppress(ControlFlowError):
            for node in Parser(script).parse_lines():
                with suppress(RecursionError):
                    self._run_node(node)
        return state.executed

    @property
    def _expander(self) -> Expander:
        return Expander(self._state.variables, self._capture_output, self._state.charge_budget)

    def _run_node(self, node: Node) -> Status:
        self._state.steps_left -= 1
        match node:
            case syntax.Simple():
                return self._run_simple(node)
            case syntax.Redirected():
                return self._run_redirected(node)
            case syntax.Sequence(items):
                return self._run_nodes(items)
            case syntax.AndOr():
                return self._run_and_or(node)
            case syntax.Pipeline([stage], True):
                return _negate_status(self._run_node(stage))
            case syntax.Pipeline(stages):
                piped = None
                for stage in stages:
                    piped = self._capture_output(stage, piped)
                self._state.output.append(piped or "")
            case syntax.Subshell(body, background):
                with self._state.enter_subshell():
                    self._run_node(body)
                return background or None
            case syntax.If(condition, then, otherwise):
                status = self._run_node(condition)
                self._run_branches([(status, then), (_negate_status(status), otherwise)])
            case syntax.While(condition, body, until):
                if self._run_node(condition) is not until:
                    self._run_if(None, body)
            case syntax.For():
                self._run_for(node)
            case syntax.Switch():
                self._run_case(node)
            case syntax.Function(name, body):
                self._state.functions[name] = body
                return True
            case syntax.Expression(word):
                self._expander.expand_text(word)
                self._state.output.append(UNKNOWN)
        return None

    def _run_nodes(self, nodes: Iterable[Node]) -> Status:
        status: Status = True
        for node in nodes:
            status = self._run_node(node)
        return status

    def _capture_output(self, node: Node, stdin: str | None = None) -> str:
        state = self._state
        outer, state.output = state.output, []
        with state.enter_subshell():
            state.stdin = state.stdin if stdin is None else stdin
            self._run_node(node)
        output, state.output = state.output, outer
        return "".join(output)

    def _run_if(self, condition: Status, node: Node) -> Status:
        """Execute `node` unless `condition` is False. If `condition` is None, `node` cannot terminate the script."""
        if condition:
            return self._run_node(node)
        if condition is None:
            with suppress(ControlFlowError):
                self._run_node(node)
        return None

    def _run_branches(self, arms: list[tuple[Status, Node]]) -> None:
        fork = Fork(len(self._state.output))
        for arm, (condition, node) in enumerate(arms, 1):
            with self._state.enter_branch(fork, arm):
                self._run_if(condition, node)

    def _run_and_or(self, node: syntax.AndOr) -> Status:
        """Treat `test && a || b` as an if/else."""
        fork = Fork(len(self._state.output))
        status, arm = self._run_node(node.first), 0
        for operator, operand in node.rest:
            arm += operator == "||"
            if status is not (operator == "||"):
                with self._state.enter_branch(fork, arm):
                    status = self._run_if(None if status is None else True, operand)
        return status

    def _run_for(self, node: syntax.For) -> None:
        """Treat a loop that can `break` as a retry loop that succeeds on its first iteration."""
        state = self._state
        outer, state.may_break = state.may_break, False
        for value in self._expander.expand_fields(node.values):
            state.variables[node.name] = [value]
            self._run_if(None, node.body)
            if state.may_break or state.steps_left <= 0:
                break
        state.may_break = outer

    def _run_case(self, node: syntax.Switch) -> None:
        subject = self._expander.expand_text(node.subject)
        arms: list[tuple[Status, Node]] = []
        for words, body in node.arms:
            patterns = [self._expander.expand_text(word) for word in words]
            if UNKNOWN in "".join([subject, *patterns]):
                arms.append((None, body))
            elif any(fnmatchcase(subject, pattern) for pattern in patterns):
                arms.append((True, body))
                break
        self._run_branches(arms)

    def _run_redirected(self, node: syntax.Redirected) -> Status:
        state = self._state
        outer = state.stdin, state.inputs, state.output
        for redirect in node.redirects:
            target, operator = self._expander.expand_text(redirect.target), redirect.operator.removeprefix("0")
            if operator == "<":
                state.stdin, state.inputs = UNKNOWN, [resolve_path(state.cwd, target)]
            elif operator.startswith("<<"):
                state.stdin = target
            elif operator.removeprefix("1").startswith((">", "&>")):
                state.output = []
        try:
            return self._run_node(node.body)
        finally:
            state.stdin, state.inputs, state.output = outer

    def _run_source(self, text: str) -> Status:
        if self._state.charge_budget(len(text)):
            with suppress(RecursionError):
                return self._run_nodes(Parser(text).parse_lines())
        return None

    def _run_simple(self, node: syntax.Simple) -> Status:
        state = self._state
        words, executed_count = self._expander.expand_fields(node.words), len(state.executed)
        state.steps_left -= len(words) // 10
        assigned = {
            name: [self._expander.expand_text(values[0])] if len(values) == 1 else self._expander.expand_fields(values)
            for name, values in node.assignments
        }
        if not words or words[0] in syntax.DECLARATIONS:
            state.variables.update(assigned)
            if state.inputs:  # `$(<file)`
                self._run_program(["cat"])
            return len(state.executed) == executed_count or None
        with state.override_variables(assigned):
            return self._call_function(words) if words[0] in state.functions else self._run_command(words)

    def _run_command(self, words: list[str]) -> Status:
        state = self._state
        match words:
            case [name, *_] if name in _BUILTINS:
                return _BUILTINS[name](state, words)
            case ["eval", *rest]:
                return self._run_source(" ".join(rest))
            case ["source" | ".", "/dev/stdin"]:
                script, state.stdin = state.stdin or "", None
                return self._run_source(script)
            case ["trap", script, *signals] if {"EXIT", "0"} & set(signals):
                return self._run_nested_shell(["-c", "--", script])
            case ["exec"] | ["trap", *_]:
                return True
            case ["exec", *_]:
                self._run_program(words)
                return _raise_control_flow(state, ["exit"])
            case ["read" | "unset", *names]:
                state.variables.update({name: [UNKNOWN] for name in names if name.isidentifier() and name != "PWD"})
        return self._run_program(words)

    def _call_function(self, words: list[str]) -> Status:
        state = self._state
        body = state.functions[words[0]]
        # The function is empty during its own call, so that recursion terminates.
        state.functions[words[0]] = syntax.Sequence([])
        try:
            with state.override_variables({"@": words}):
                return self._run_node(body) if state.steps_left > 0 else None
        except ControlFlowError as jump:
            if jump.args != ("return",):
                raise
            return None
        finally:
            state.functions[words[0]] = body

    def _run_program(self, words: list[str]) -> Status:
        state = self._state
        entries = "".join(state.variables.get("PATH", [])).split(":", _MAX_PATH_ENTRIES)[:_MAX_PATH_ENTRIES]
        path = [resolve_path(state.cwd, part) for part in entries if part not in ("", UNKNOWN)]
        command = SimpleCommand(words, state.cwd, [*state.inputs], path, state.branches)
        if (wrapped := unwrap_command(words, state.stdin)) is not None:
            for inner in wrapped:
                with state.enter_subshell():
                    state.variables["PWD"] = [command.resolve_path(inner.cwd)]
                    if inner.words:
                        self._run_program(inner.words)
        elif command.program not in SHELLS or not self._run_nested_shell(words[1:]):
            state.executed.append(command)
            state.inputs.clear()
            state.output.append(self._known_output(command) or predict_output(command, state.stdin, self._root))
        return _CONSTANT_STATUSES.get(words[0])

    def _run_nested_shell(self, arguments: list[str]) -> bool:
        """Execute the script of `sh -c` or of standard input. Return False if the script is in a file."""
        state = self._state
        options, operands = _split_shell_options(arguments)
        if options.keys() & {"-n", "--help", "--version"}:
            return True
        if "-c" in options and operands:
            script, parameters = operands[0], operands[1:]
        elif state.stdin not in (None, UNKNOWN) and ("-s" in options or operands in ([], ["-"], ["/dev/stdin"])):
            script, parameters = state.stdin or "", ["sh", *operands]
        else:
            return False
        with state.enter_subshell():
            state.variables["@"] = parameters or ["sh"]
            state.stdin = state.stdin if "-c" in options else None
            self._run_source(script)
        return True
