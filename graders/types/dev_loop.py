"""`dev-loop`: whether the agent worked under its framework's reloading dev server."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import NonNegativeInt, PositiveInt, ValidationInfo, field_validator

from evalfleet.errors import HarnessError
from evalfleet.graders.answers import has_tool_calls, read_transcript
from evalfleet.graders.base import Grader, GradingContext
from evalfleet.graders.dev_loop.analyzer import DevLoopAnalyzer
from evalfleet.graders.dev_loop.preset import DevLoopPreset
from evalfleet.graders.presets.loader import load_preset
from evalfleet.records.base import Signals
from evalfleet.records.cli_log import SHIM_LIST, read_calls
from evalfleet.records.task import Task
from evalfleet.records.verdict import Verdict
from evalfleet.store import layout
from evalfleet.text import pluralize
from evalfleet.transcripts import TEXT

TYPE = "dev-loop"


class DevLoop(Grader):
    preset: DevLoopPreset
    """`gofastr`, the path of a YAML file in the suite, or a preset's keys."""
    max_launches: PositiveInt = 2
    min_rebuilds: NonNegativeInt = 2

    @field_validator("preset", mode="before")
    @classmethod
    def _load_preset(cls, preset: object, info: ValidationInfo) -> object:
        return load_preset(TYPE, preset, DevLoopPreset, info) if isinstance(preset, str) else preset

    def grade(self, context: GradingContext) -> Verdict:
        agent, analyzer = context.evidence.agent, DevLoopAnalyzer(self.preset, context)
        shimmed = shim_list.read_text().split() if (shim_list := context.get_file(SHIM_LIST)) else []
        if not (shows_calls := has_tool_calls(context)) and not shimmed and agent.seconds:
            raise HarnessError(
                "no tool calls or shim calls were recorded; set `shims` in the task, or run with --transcript-format"
            )
        if log := context.get_file(layout.CLI_LOG):
            analyzer.read_log(read_calls(log))
        if agent.transcript_format != TEXT:
            analyzer.read_transcript(read_transcript(context), agent.transcript_format)
        builder = self.preset.rebuild.split()[0] if self.preset.rebuild else None
        rebuilds = analyzer.rebuilds if builder in shimmed else None
        signals: Signals = {
            "dev_launches": analyzer.launches.total,
            "bypass_runs": analyzer.bypasses.total,
            "binary_launches": analyzer.binary_launches.total,
            "dev_rebuilds": rebuilds,
            "calls_before_dev": analyzer.calls_before_launch if shows_calls or not analyzer.launches.total else None,
            "lookups": analyzer.lookups,
        }
        name = f"`{self.preset.launch[0].removesuffix(' {end}')}`"
        violations = list(self._find_violations(analyzer, name, rebuilds))
        lines = violations or [f"launched {name} {pluralize(analyzer.launches.total, 'time')}, with no bypass"]
        if builder and rebuilds is None:
            lines = [*lines, f"rebuilds were not checked, as `{builder}` is not among the task's shims"]
        return Verdict(not violations, "\n".join(lines), signals)

    def _find_violations(self, analyzer: DevLoopAnalyzer, name: str, rebuilds: int | None) -> Iterator[str]:
        bypasses = {"ran the app": analyzer.bypasses, "launched a built binary": analyzer.binary_launches}
        for action, counter in bypasses.items():
            if counter.total:
                yield f"{action} outside the dev loop {pluralize(counter.total, 'time')}, first {counter.example}"
        if not (launches := analyzer.launches.total):
            yield f"never launched {name}"
        if launches > self.max_launches:
            yield f"launched {name} {launches} times instead of letting it reload; max_launches is {self.max_launches}"
        if launches and rebuilds is not None and rebuilds < self.min_rebuilds:
            yield f"{name} rebuilt the app {pluralize(rebuilds, 'time')}; min_rebuilds is {self.min_rebuilds}"


def find_preset(task: Task, suite: Path) -> DevLoopPreset | None:
    """Return the preset of the dev-loop grader of `task`, if it has one. It also defines the format of PORT."""
    spec = next((spec for spec in task.graders if spec.type == TYPE), None)
    directories = {"task": suite / task.directory, "suite": suite}
    return DevLoop.model_validate(spec.model_dump(), context=directories).preset if spec else None
