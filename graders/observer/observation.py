"""The events of one execution of a grader's script, indexed by run and by test."""

from collections import defaultdict
from dataclasses import dataclass

from evalfleet.graders.observer.events import Frame, ObserverEvent
from evalfleet.graders.observer.ownership import Ownership


@dataclass(frozen=True, order=True)
class TestId:
    file: str
    name: str
    """Empty for the collection of the file itself."""

    def __str__(self) -> str:
        return f"{self.file}::{self.name}" if self.name else self.file

    def strip_parameters(self) -> TestId:
        """Parameter IDs can differ between two runs of the same tests."""
        return TestId(self.file, self.name.partition("[")[0])


class Observation:
    def __init__(self, events: list[ObserverEvent], ownership: Ownership) -> None:
        self._events: defaultdict[str, list[ObserverEvent]] = defaultdict(list)
        self._exits_during_runs: set[ObserverEvent] = set()
        active_runs = set()
        for event in (_normalize_paths(event, ownership) for event in events):
            self._events[event.kind].append(event)
            if event.kind == "start":
                active_runs.add(event.run_id)
            elif event.kind == "finish":
                active_runs.discard(event.run_id)
            elif event.kind == "exit" and event.run_id in active_runs:
                self._exits_during_runs.add(event)
        self.starts = {event.run_id: event for event in self._events["start"]}
        self.statuses = {event.run_id: event.status for event in self._events["finish"]}
        self.bodies = {(event.run_id, get_test_id(event)): event for event in self._events["body"]}
        self.reports = {(event.run_id, get_test_id(event)): event for event in self._events["report"]}

    def get_events(self, *kinds: str) -> list[ObserverEvent]:
        return [event for kind in kinds for event in self._events[kind]]

    def get_runner(self, run_id: str) -> str:
        return self.starts[run_id].name if run_id in self.starts else ""

    def is_during_run(self, exit_event: ObserverEvent) -> bool:
        return exit_event in self._exits_during_runs

    def is_successful(self, run_id: str) -> bool:
        """Whether the run, or the `node --test` that spawned it, finished with status 0."""
        start = self.starts.get(run_id)
        return self.statuses.get(start.parent_run_id or run_id if start else run_id) == 0

    def list_executed_tests(self) -> set[TestId]:
        return {test for (_, test), report in self.reports.items() if test.name and report.outcome != "skipped"}


def get_test_id(event: ObserverEvent) -> TestId:
    return TestId(event.file, event.name)


def _normalize_paths(event: ObserverEvent, ownership: Ownership) -> ObserverEvent:
    def normalize_frame(frame: Frame) -> Frame:
        return frame.model_copy(update={"file": ownership.normalize_path(frame.file)})

    return event.model_copy(
        update={
            "file": ownership.normalize_path(event.file),
            "files": tuple(map(ownership.normalize_path, event.files)),
            "stack": tuple(map(normalize_frame, event.stack)),
        }
    )
