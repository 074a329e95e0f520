"""Calls a suite's Python grader, inside the sandbox. It runs as a script, on only the standard library.

It reads the trial as JSON on stdin and prints one JSON object: a verdict, or `error` if the grader is defective.
"""

import json
import os
import runpy
import subprocess
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

# Raised by reading a missing or malformed file, which is attributed to the agent.
_WORKSPACE_ERRORS = (
    FileNotFoundError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
    json.JSONDecodeError,
    UnicodeError,
)


@dataclass
class TrialView:
    """The argument of a suite's `grade` function."""

    task: str
    prompt: str
    answer: str
    settings: dict[str, Any]
    changed: list[str]
    workspace: Path
    before: Path
    _logs: Path

    def events(self) -> Iterator[dict[str, Any]]:
        return self._read_log("events")

    def calls(self) -> Iterator[dict[str, Any]]:
        return self._read_log("calls")

    def run(self, command: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(command, shell=True, cwd=self.workspace, capture_output=True, errors="replace")

    def _read_log(self, name: str) -> Iterator[dict[str, Any]]:
        with (self._logs / name).open("rb") as lines:
            yield from map(json.loads, lines)


def _convert_result(result: object) -> dict[str, object]:
    match result:
        case bool():
            return {"passed": result}
        case (bool(passed), str(detail)):
            return {"passed": passed, "detail": detail}
        case {"passed": bool()} if isinstance(result, dict):
            score = result.get("score")
            if score is None:
                return result
            if isinstance(score, Real) and 0 <= float(score) <= 1:
                return result | {"score": float(score)}
            return {"error": f"returned the score {score!r:.200}; return a number from 0 to 1"}
    return {"error": f"returned {result!r:.200}; return True, False, (passed, detail) or a dict with `passed`"}


def _call_grader(file: str, function: str, trial: TrialView) -> dict[str, object]:
    is_loaded = False
    try:
        grade = runpy.run_path(file)[function]
        is_loaded = True
        return _convert_result(grade(trial))
    except BaseException as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
        filenames = [frame.filename for frame in frames] + [str(getattr(error, "filename", None) or "")]
        is_in_workspace = any(Path(filename).is_relative_to(trial.workspace) for filename in filenames)
        summary = f"{type(error).__name__}: {error}"
        if isinstance(error, AssertionError):
            summary = str(error) or f"{Path(frames[-1].filename).name}:{frames[-1].lineno}: {frames[-1].line}"
        detail = f"{summary}\n{''.join(traceback.format_list(frames[-10:]))}"
        if is_in_workspace or (
            is_loaded and (isinstance(error, (AssertionError, *_WORKSPACE_ERRORS)) or _is_workspace_import_error(error))
        ):
            return {"passed": False, "detail": detail, "score": 0}
        return {"error": detail}


def _is_workspace_import_error(error: BaseException) -> bool:
    """Whether an import failed after the grader added the workspace to `sys.path`."""
    return isinstance(error, ImportError) and any(
        Path(entry).resolve().is_relative_to(Path.cwd()) for entry in sys.path
    )


def main() -> None:
    file, function = sys.argv[1:]
    fields = json.load(sys.stdin)
    trial = TrialView(**fields | {name: Path(fields[name]) for name in ("workspace", "before", "_logs")})
    # Redirect stdout to stderr, so that printed output cannot be read as the verdict.
    with os.fdopen(os.dup(1), "w") as verdict:
        os.dup2(2, 1)
        sys.path[:0] = [os.path.dirname(file), os.environ["SUITE"]]
        result = _call_grader(file, function, trial)
        for key in result.keys() & {"detail", "error"}:
            result[key] = str(result[key])[:16_000]
        verdict.write(json.dumps(result, default=str))
    sys.stdout.flush()
    os._exit(0)  # without waiting for threads that the agent's code left running


if __name__ == "__main__":
    main()
