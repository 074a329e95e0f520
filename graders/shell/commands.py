"""Simple commands: option parsing, wrappers such as `env` and `tmux`, and the files that a command reads."""

import posixpath
import re
import shlex
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import groupby, takewhile

UNKNOWN = "\ue000"
"""Placeholder for text that is known only at run time, such as the value of an inherited variable."""
SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "ash"}
Branch = tuple[object, int]
"""A branch point and the index of its arm. Arm 0 is the continuation after `&&`."""


def resolve_path(cwd: str, path: str) -> str:
    if path.startswith(UNKNOWN):
        return path
    joined = posixpath.normpath(posixpath.join(cwd, path))
    return joined[1:] if joined.startswith("//") else joined


@dataclass(slots=True)
class SimpleCommand:
    words: list[str]
    """Unquoted and expanded, without redirections or wrappers such as `nohup`. Globs are not expanded."""
    cwd: str
    inputs: list[str] = field(default_factory=list)
    """Absolute paths of the files redirected with `<`."""
    path: list[str] = field(default_factory=list)
    """Directories that the script added to PATH."""
    branches: tuple[Branch, ...] = ()
    """The enclosing branches, outermost first."""

    @property
    def program(self) -> str:
        return posixpath.basename(self.words[0])

    @property
    def is_conditional(self) -> bool:
        """Whether the command follows `||`, or is inside an `if` or a `case`."""
        return any(arm for _, arm in self.branches)

    def resolve_path(self, path: str) -> str:
        return resolve_path(self.cwd, path)


def select_reachable(commands: list[SimpleCommand], depth: int = 0) -> list[SimpleCommand]:
    """Return the largest subset of `commands` that one execution can reach: an `if` or its `else`, never both."""
    reachable = []
    forks: dict[object, dict[int, list[SimpleCommand]]] = defaultdict(lambda: defaultdict(list))
    for command in commands:
        if depth < len(command.branches):
            fork, arm = command.branches[depth]
            forks[fork][arm].append(command)
        else:
            reachable.append(command)
    for arms in forks.values():
        longest = max([select_reachable(nested, depth + 1) for nested in arms.values()], key=len)
        reachable += longest
    return reachable


def split_options(
    arguments: list[str], value_options: Collection[str] = (), *, permute: bool = False
) -> tuple[list[tuple[str, str]], list[str]]:
    """Return options and operands as getopt parses them. If `permute` is set, options may follow operands."""
    options: list[tuple[str, str]] = []
    operands: list[str] = []
    remaining = iter(arguments)
    for word in remaining:
        if word == "--":
            break
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            options.append((name, next(remaining, "") if name in value_options and not equals else value))
        elif word.startswith("-") and word != "-":
            for index, letter in enumerate(word[1:], 2):
                if f"-{letter}" in value_options:
                    options.append((f"-{letter}", word[index:] or next(remaining, "")))
                    break
                options.append((f"-{letter}", ""))
        else:
            operands.append(word)
            if not permute:
                break
    return options, [*operands, *remaining]


@dataclass(frozen=True)
class _Wrapper:
    value_options: str = ""
    no_op_options: str = ""
    """Options with which the wrapper executes no command."""
    operand_count: int = 0
    """The number of operands before the wrapped command."""
    cwd_options: str = ""
    script_options: str = ""


_WRAPPERS = {
    **dict.fromkeys("nohup setsid builtin busybox unbuffer chronic entr systemd-run".split(), _Wrapper()),
    "env": _Wrapper("-u --unset -a --argv0 -P", cwd_options="-C --chdir", script_options="-S --split-string"),
    "command": _Wrapper(no_op_options="-v -V"),
    "exec": _Wrapper("-a"),
    **dict.fromkeys(("timeout", "gtimeout"), _Wrapper("-s --signal -k --kill-after", operand_count=1)),
    "time": _Wrapper("-f --format -o --output"),
    "nice": _Wrapper("-n --adjustment"),
    "ionice": _Wrapper("-c --class -n --classdata", no_op_options="-p"),
    **dict.fromkeys(("taskset", "chrt"), _Wrapper(no_op_options="-p", operand_count=1)),
    "stdbuf": _Wrapper("-i --input -o --output -e --error"),
    "caffeinate": _Wrapper("-t -w"),
    "strace": _Wrapper("-e -o -p -s -u -E -P"),
    "sudo": _Wrapper("-u --user -g --group -p --prompt -C -h -T", no_op_options="-l -v", cwd_options="-D --chdir"),
    "su": _Wrapper("-s --shell", operand_count=1, script_options="-c --command"),
    "doas": _Wrapper("-u"),
    "flock": _Wrapper("-w --timeout -E --conflict-exit-code", operand_count=1, script_options="-c --command"),
    "script": _Wrapper("-O --log-out -I -B -T -E", operand_count=1, script_options="-c --command"),
    "screen": _Wrapper("-S -t -c -h -p", no_op_options="-X -r -x -l"),
    "xargs": _Wrapper("-a -d -E -I -L -n -P -s --max-args --max-procs --delimiter"),
    "watch": _Wrapper("-n --interval"),
    "watchexec": _Wrapper("-e --exts -w --watch -i --ignore -f --filter"),
    "nodemon": _Wrapper("-e --ext -w --watch -i --ignore --signal", script_options="-x --exec"),
    "daemonize": _Wrapper("-e -o -p -l -u -E", cwd_options="-c"),
}
# Unknown text is treated as an assignment, as in `env $(cat .env) ...`.
_ASSIGNMENT = re.compile(rf"[A-Za-z_]\w*=|-$|{UNKNOWN}$")
_UNSELECTIVE_PREDICATES = {"-type", "-executable", "-maxdepth", "-print", "-print0"}
_TMUX_SPAWN_ACTIONS = {"new", "new-session", "new-window", "neww", "split-window", "splitw", "respawn-pane"}


@dataclass
class WrappedCommand:
    words: list[str]
    cwd: str = "."


def unwrap_command(words: list[str], stdin: str | None) -> list[WrappedCommand] | None:
    """Return the commands that the wrapper `words` executes (a script as `sh -c SCRIPT`), or None if there are none."""
    program, arguments = posixpath.basename(words[0]), words[1:]
    if program == "tmux":
        return _unwrap_tmux(split_options(arguments, ("-L", "-S", "-f"))[1])
    if program == "find":
        return _unwrap_find(arguments)
    if not (wrapper := _WRAPPERS.get(program)):
        return None
    value_options = f"{wrapper.value_options} {wrapper.cwd_options} {wrapper.script_options}".split()
    options, operands = split_options(arguments, value_options)
    operands = operands[wrapper.operand_count :]
    if wrapper.operand_count and wrapper.script_options:
        trailing_options, operands = split_options(operands, value_options)
        options += trailing_options
    wrapped = WrappedCommand(operands)
    while program in ("env", "sudo") and operands and _ASSIGNMENT.match(operands[0]):
        del operands[0]
    for name, value in options:
        if name in ("--help", "--version", *wrapper.no_op_options.split()):
            return None
        if name in wrapper.cwd_options.split():
            wrapped.cwd = value
        if name in wrapper.script_options.split():
            wrapped.words = _wrap_script(f"{value} {shlex.join(operands)}")
    if program == "watch":
        wrapped.words = _wrap_script(" ".join(operands))
    if program == "xargs" and operands:
        input_text, placeholder = (stdin or UNKNOWN).strip(), dict(options).get("-I")
        substituted = [word.replace(placeholder, input_text) for word in operands] if placeholder else []
        wrapped.words = substituted or [*operands, *input_text.split()]
    return [wrapped] if wrapped.words else None


def _wrap_script(text: str) -> list[str]:
    return ["sh", "-c", text]


def _unwrap_tmux(words: list[str]) -> list[WrappedCommand] | None:
    actions = (_unwrap_tmux_action(*group) for is_separator, group in groupby(words, ";".__eq__) if not is_separator)
    return [wrapped for wrapped in actions if wrapped] or None


def _unwrap_tmux_action(action: str, *remaining: str) -> WrappedCommand | None:
    options, operands = split_options(list(remaining), "-s -n -c -t -e -x -y -F".split())
    if action in ("send", "send-keys"):
        keystrokes = "".join("\n" if key in ("Enter", "C-m", "C-c") else key for key in operands)
        return WrappedCommand(_wrap_script(keystrokes.rpartition("\n")[0]))
    if action in _TMUX_SPAWN_ACTIONS and operands:
        return WrappedCommand(operands if operands[1:] else _wrap_script(operands[0]), dict(options).get("-c", "."))
    return None


def build_find_glob(arguments: list[str]) -> str:
    """Return a glob that approximates the output of `find` with `arguments`."""
    root = arguments[0] if arguments and not arguments[0].startswith(("-", "(", "!")) else "."
    tests = zip(["", *arguments], arguments, arguments[1:], strict=False)
    names = (name for before, test, name in tests if test in ("-name", "-iname") and before not in ("!", "-not"))
    predicates = {word for word in takewhile("-exec".__ne__, arguments) if re.match("-[a-z]", word)}
    depth = "" if "-maxdepth 1 " in " ".join([*arguments, ""]) else "**/"
    return f"{root}/{depth}{next(names, '*' if predicates <= _UNSELECTIVE_PREDICATES else UNKNOWN)}"


def _unwrap_find(arguments: list[str]) -> list[WrappedCommand] | None:
    pattern, remaining = build_find_glob(arguments), iter(arguments)
    actions = (takewhile(lambda word: word not in (";", "+"), remaining) for word in remaining if word == "-exec")
    return [WrappedCommand([word.replace("{}", pattern) for word in action]) for action in actions] or None


@dataclass(frozen=True)
class _Reader:
    value_options: str = ""
    pattern_options: str = ""
    """If set, the first operand is a pattern or script unless one of these options is present."""
    recursive: bool = False
    """Whether the program searches the working directory when it has no file operand."""


_SEARCH_OPTIONS = "-m --max-count -A -B -C --context --after-context --before-context"
_GREP = _Reader(f"{_SEARCH_OPTIONS} -d -D --include --exclude --exclude-dir", "-e --regexp -f --file")
_READERS = {
    **dict.fromkeys("cat tac less more bat batcat glow nl strings view diff paste column".split(), _Reader()),
    **dict.fromkeys(("head", "tail"), _Reader("-n --lines -c --bytes")),
    **dict.fromkeys(("cut", "sort", "fold", "fmt"), _Reader("-d -f -c -k -t -o -w")),
    **dict.fromkeys(("grep", "egrep", "fgrep", "ugrep"), _GREP),
    **dict.fromkeys(
        ("rg", "ag", "ack"),
        _Reader(f"{_SEARCH_OPTIONS} -g --glob --iglob -t --type -T -M -r -j --max-depth", _GREP.pattern_options, True),
    ),
    **dict.fromkeys(("awk", "gawk", "mawk"), _Reader("-F -v", "-f")),
    "sed": _Reader("", "-e --expression -f --file"),
    "jq": _Reader("", "-f"),
}


def get_files_read(command: SimpleCommand) -> list[str]:
    """Return the absolute paths that `command` reads or searches. Globs are not expanded."""
    program, arguments = command.program, command.words[1:]
    reader = _READERS.get(program)
    if program == "git" and arguments[:1] == ["grep"]:
        reader, arguments = _GREP, ["-r", *arguments[1:]]
    if program == "git" and arguments[:1] == ["show"]:
        return [command.resolve_path(word.partition(":")[2]) for word in arguments if ":" in word and word[0] != "-"]
    if reader is None:
        return command.inputs
    patterns = reader.pattern_options.split()
    pairs, operands = split_options(arguments, [*reader.value_options.split(), *patterns], permute=True)
    options = dict(pairs).keys()
    if options & {"--help", "--files"} or (program == "sed" and options & {"-i", "--in-place"}):
        return []
    if patterns and not options & set(patterns):
        operands = operands[1:]
    if reader.recursive or (reader is _GREP and options & {"-r", "-R", "--recursive"}):
        globs = [value for name, value in pairs if name in ("-g", "--glob") and "/" in value and value[0] != "!"]
        operands = globs if globs and operands in ([], ["."]) else operands or ["."]
    return [*(command.resolve_path(path) for path in operands if path != "-"), *command.inputs]
