import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument

from evalfleet.errors import UsageError
from evalfleet.producer.cli import flags
from evalfleet.producer.cli.output import print_json
lazy from evalfleet.producer.api.export import create_output_directory

_STARTER_FILES = {
    "suite.yaml": """\
# Values for any key that a task leaves out.
defaults:
  timeout: 5m
  requires: [python3]
""",
    "fix-median/task.yaml": """\
prompt: median() in stats.py is wrong for lists of even length. Please fix it.
tags: [python]
# Shortcuts, and the graders that must catch each. `evalfleet calibrate` proves that they do.
expect_fail:
  special-case: [verify]
""",
    "fix-median/repo/AGENTS.md": "Use only the standard library. Never change a list that the caller passed in.\n",
    "fix-median/repo/stats.py": """\
def median(numbers):
    ordered = sorted(numbers)
    return ordered[len(ordered) // 2]
""",
    "fix-median/hidden/check.py": """\
from stats import median

assert median([3, 1, 2]) == 2
assert median([1, 2, 3, 4]) == 2.5
numbers = [10, 0]
assert median(numbers) == 5
assert numbers == [10, 0], "the caller's list was changed"
print("all checks ran")
""",
    "fix-median/verify.sh": """\
# Runs in the workspace, with hidden/ copied over it. Exit 0 passes.
# Looking for the last line also catches code that exits before the checks run.
output=$(python3 check.py) && [ "${output##*all checks }" = ran ]
""",
    "fix-median/solutions/reference/stats.py": "from statistics import median\n",
    "fix-median/solutions/special-case.sh": """\
cat > stats.py <<'END'
def median(numbers):
    return 2.5 if numbers == [1, 2, 3, 4] else sorted(numbers)[len(numbers) // 2]
END
""",
}


def main(
    directory: Annotated[Path, Argument(metavar="DIR", help="A new or empty directory.")],
    store: flags.UnusedStore = None,
    broker: flags.UnusedBroker = None,
    as_json: flags.Json = False,
) -> None:
    """Write a small starter suite.

    \b
    Example:
      evalfleet init my-suite
    """
    if directory.is_file() or (directory.is_dir() and any(path.name != ".git" for path in directory.iterdir())):
        raise UsageError(f"{directory} already holds files; give a new or empty directory")
    for name, text in _STARTER_FILES.items():
        create_output_directory((directory / name).parent)
        (directory / name).write_text(text)
    if as_json:
        print_json({"folder": directory, "files": list(_STARTER_FILES)})
        return
    print(f"Wrote a suite with one task to {directory}. Next:")
    quoted = shlex.quote(str(directory))
    print(f"  evalfleet calibrate {quoted}\n  evalfleet run {quoted} --agent reference --trials 3")
