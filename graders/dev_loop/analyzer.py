"""Derivation of the dev-loop signals from cli.log and the transcript."""

import posixpath
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from evalfleet.graders.base import GradingContext
from evalfleet.graders.dev_loop.binaries import BinaryTracker
from evalfleet.graders.dev_loop.matching import PresetMatcher, is_word_match
from evalfleet.graders.dev_loop.preset import DevLoopPreset
from evalfleet.graders.shell import UNKNOWN, Interpreter, SimpleCommand, extract_commands, get_files_read
from evalfleet.graders.shell.commands import SHELLS, resolve_path, select_reachable
from evalfleet.graders.shell.interpreter import KnownOutput
from evalfleet.records.cli_log import ShimCall, get_shim_directory
from evalfleet.transcripts.events import TranscriptEvent

_IN_BACKGROUND = re.compile(r'(?<!\\)"run_in_background":\s*true')
_SCRIPT_RUNNERS = {*SHELLS, "source", ".", "python", "python3", "node"}
_TASK_RUNNERS = {"make", "just", "task", "npm", "pnpm", "yarn", "mage", "rake"}
_MAX_SCRIPT_BYTES = 1 << 16


@dataclass(eq=False)
class CallCounter:
    logged: Counter[str] = field(default_factory=Counter)
    """Calls in cli.log, by program."""
    by_name: Counter[str] = field(default_factory=Counter)
    """Calls by name in the transcript, by program. A shim also logs these."""
    by_path: int = 0
    """Calls by path in the transcript, which no shim logs."""
    example: str = ""

    @property
    def total(self) -> int:
        return (self.logged | self.by_name).total() + self.by_path

    def record_example(self, words: list[str], location: str) -> None:
        """Keep the first call in the transcript as the example, or else the first in cli.log."""
        if not self.example or self.by_name.total() + self.by_path == 1:
            text = " ".join(shlex.join(word.replace(UNKNOWN, "...") for word in words).split())
            self.example = f"`{text[:100]}` at {location}"


@dataclass
class ToolCall:
    line: int
    commands: list[SimpleCommand]
    files_read: list[str]


def iter_tool_calls(
    events: Iterable[TranscriptEvent],
    transcript_format: str,
    workspace: str,
    known_output: KnownOutput = lambda command: None,
) -> Iterator[ToolCall]:
    """Yield each tool call with its commands. Most agents start every command in `workspace`.

    Claude Code keeps the working directory of a successful foreground command, unless it is outside `workspace`.
    """
    cwd, previous_cwd, cd_call_id = workspace, workspace, None
    for event in events:
        if event.kind == "tool_result" and event.failed and event.call_id == cd_call_id:
            cwd = previous_cwd
        if event.kind != "tool_call":
            continue
        start = resolve_path(cwd, event.cwd or ".")
        shell = Interpreter(start, known_output)
        paths = [resolve_path(start, path) for path in event.files_read]
        yield ToolCall(event.line, shell.run_script(event.command or ""), paths)
        if transcript_format == "claude" and shell.cwd != cwd and not _IN_BACKGROUND.search(event.text):
            previous_cwd, cd_call_id = cwd, event.call_id
            cwd = shell.cwd if shell.cwd.startswith(f"{workspace}/") else workspace


class DevLoopAnalyzer:
    def __init__(self, preset: DevLoopPreset, context: GradingContext) -> None:
        self._preset = preset
        self._matcher = PresetMatcher(preset, context)
        self._binaries = BinaryTracker(self._matcher, context)
        self._shim_directory = get_shim_directory(context.evidence.workspace_path)
        self.launches, self.bypasses, self.binary_launches = CallCounter(), CallCounter(), CallCounter()
        self._builds: Counter[int] = Counter()
        """Build counts, by the call number of the launch that they ran under."""
        self._orphan_builds: Counter[tuple[str, str]] = Counter()
        """Build counts of watchers launched without a shim, by (output path or else process, process)."""
        self._call_count = 0
        self._launch_index: int | None = None
        self._script_indices: dict[bool, int] = {}
        """The index of the first tool call whose script certainly (True) or possibly (False) launches."""
        self._lookup_indices: list[int] = []
        self._logged_lookup_count = 0
        self._logged_programs: set[str] = set()

    def read_log(self, calls: Iterable[ShimCall]) -> None:
        # Calls whose children are not attributed to the agent, each mapped to its enclosing launch, if any.
        owners: dict[int | None, int | None] = {}
        for call in calls:
            self._logged_programs.add(call.tool)
            command = self._matcher.resolve_alias(SimpleCommand([call.tool, *call.args], call.cwd))
            self._binaries.record_command(command)
            build = self._matcher.find_match(command, [self._preset.rebuild] if self._preset.rebuild else [])
            if launch := owners.get(call.under):
                self._builds[launch] += bool(build)
                owners[call.number] = None if build else launch
            elif self._is_launch(command):
                self._count_logged(self.launches, call)
                owners[call.number] = call.number
            elif call.under in owners:
                owners[call.number] = None
            elif self._matcher.find_match(command, self._preset.bypass):
                self._count_logged(self.bypasses, call)
                owners[call.number] = None
            elif build:
                self._count_orphan_build(call, build.output or "")
            elif command.program in self._preset.framework:
                owners[call.number] = None
            if not self.launches.logged and call.under not in owners:
                self._logged_lookup_count += self._is_lookup(command)

    def _count_logged(self, counter: CallCounter, call: ShimCall) -> None:
        counter.logged[call.tool] += 1
        counter.record_example([call.tool, *call.args], f"cli.log line {call.number}")

    def _count_orphan_build(self, call: ShimCall, output: str) -> None:
        if self._preset.rebuild_output and is_word_match(output, self._preset.rebuild_output):
            self._orphan_builds[output, call.parent] += 1
        elif self._is_framework(call.parent):
            self._orphan_builds[call.parent, call.parent] += 1

    def _is_launch(self, command: SimpleCommand) -> bool:
        return bool(self._matcher.find_match(command, self._preset.launch))

    def _is_framework(self, process: str) -> bool:
        return process.partition(" ")[2] in self._preset.framework

    def read_transcript(self, events: Iterable[TranscriptEvent], transcript_format: str) -> None:
        for call in iter_tool_calls(events, transcript_format, self._matcher.workspace, self._matcher.predict_output):
            if self._launch_index is None and self._has_docs_path(call.files_read):
                self._lookup_indices.append(self._call_count)
            by_counter: dict[CallCounter, list[SimpleCommand]] = defaultdict(list)
            for command in call.commands:
                if counter := self._classify_command(command):
                    by_counter[counter].append(command)
            for counter, grouped in by_counter.items():
                for command in select_reachable(grouped):
                    self._count_transcribed(counter, command, f"transcript line {call.line}")
            self._call_count += 1

    def _classify_command(self, original: SimpleCommand) -> CallCounter | None:
        """Record `original`, and return the counter that it belongs to, if any."""
        command, counter = self._matcher.resolve_alias(original), None
        if self._is_launch(command):
            counter = self.launches
            self._launch_index = self._call_count if self._launch_index is None else self._launch_index
        elif self._matcher.find_match(command, self._preset.bypass):
            counter = self.bypasses
        elif self._binaries.is_launch(command):
            counter = self.binary_launches
        elif self._launch_index is None:
            if self._is_lookup(command):
                self._lookup_indices.append(self._call_count)
            elif self.launches.logged and True not in self._script_indices:
                self._record_script(command)
        self._binaries.record_command(command)
        return counter

    def _count_transcribed(self, counter: CallCounter, command: SimpleCommand, location: str) -> None:
        if posixpath.dirname(command.words[0]) not in ("", self._shim_directory):
            counter.by_path += 1
        elif command.is_conditional and command.program in self._logged_programs:
            return  # only the shim shows whether `pgrep gofastr || gofastr dev` launched the server
        else:
            counter.by_name[command.program] += 1
        counter.record_example(command.words, location)

    def _has_docs_path(self, paths: list[str]) -> bool:
        return any(self._matcher.is_path_match(path, self._preset.lookup_files) for path in paths)

    def _is_lookup(self, command: SimpleCommand) -> bool:
        is_lookup_command = bool(self._matcher.find_match(command, self._preset.lookup))
        return is_lookup_command or self._has_docs_path(get_files_read(command))

    def _record_script(self, command: SimpleCommand) -> None:
        """Attribute a launch in cli.log to a script by its content, because the transcript has only its name."""
        operands = [word for word in command.words[1:] if not word.startswith("-")]
        script = operands[0] if command.program in _SCRIPT_RUNNERS and operands else command.words[0]
        if command.program in _TASK_RUNNERS:
            self._script_indices.setdefault(False, self._call_count)
        elif script != command.program and not script.startswith(("/usr/", "/bin/")):
            self._script_indices.setdefault(self._is_launch_script(command.resolve_path(script)), self._call_count)

    def _is_launch_script(self, script: str) -> bool:
        entry = self._binaries.find_entry(script)
        if entry is None or entry.kind != "file" or entry.size > _MAX_SCRIPT_BYTES:
            return False
        nested = extract_commands(entry.read().decode(errors="replace"), self._matcher.workspace)
        return any(self._is_launch(self._matcher.resolve_alias(command)) for command in nested)

    @property
    def rebuilds(self) -> int:
        """The number of builds, excluding each watcher's initial build."""
        unlogged_count = self.launches.total - self.launches.logged.total()
        builds = self._orphan_builds.items()
        orphans = {key: count for key, count in builds if unlogged_count or self._is_framework(key[1])}
        # Two watchers may share an output path, and one watcher may use a new process for each build.
        watcher_count = max(len({output for output, _ in orphans}), min(len(orphans), unlogged_count))
        return sum(max(count - 1, 0) for count in self._builds.values()) + sum(orphans.values()) - watcher_count

    @property
    def calls_before_launch(self) -> int:
        if not self.launches.total:
            return -1
        if self._launch_index is None:
            return self._script_indices.get(True, self._script_indices.get(False, self._call_count))
        only_logged = self.launches.logged - self.launches.by_name
        return self._script_indices.get(True, self._launch_index) if only_logged else self._launch_index

    @property
    def lookups(self) -> int:
        if not self._call_count:
            return self._logged_lookup_count
        launch = self.calls_before_launch
        return sum(launch < 0 or index <= launch for index in self._lookup_indices)
