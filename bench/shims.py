"""What a shim adds to a call, inside a real trial: `./dev python -m bench.shims [--quick]`."""

import argparse
import json
import statistics
import sys

from bench.measure import measure_evalfleet, open_local_cli
from tests.support.cli import write_files

# Takes turns, so that other load on the machine falls on both alike.
_TIMER = """
    import json, shutil, subprocess, sys, time
    calls = {
        "short arguments": ["build", "-o", "/tmp/server", "."],
        "an argument of several lines": ["commit", "-m", "Subject\\n\\nBody"],
        "a 100 KB argument": ["x" * 100_000],
    }
    programs = shutil.which("true", path="/usr/bin:/bin"), shutil.which("true")
    times = {name: ([], []) for name in calls}
    for _ in range(int(sys.argv[1])):
        for name, arguments in calls.items():
            for program, seconds in zip(programs, times[name]):
                started = time.perf_counter()
                subprocess.run([program, *arguments], check=True)
                seconds.append(time.perf_counter() - started)
    print(json.dumps(times))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    rounds = 30 if parser.parse_args().quick else 500
    files = {"t/task.yaml": "prompt: p\nshims: ['true']", "t/verify.sh": "", "t/repo/timer.py": _TIMER}
    agent = "--agent", "command", "--agent-cmd", json.dumps([sys.executable, "timer.py", str(rounds)])
    for sandbox in ("bubblewrap", "process"):
        with open_local_cli() as cli:
            cli.env["EVALFLEET_SANDBOX"] = sandbox
            measure_evalfleet(cli, "run", write_files(cli.directory / "suite", files), *agent, "--sandbox-ack")
            (trial,) = cli.pull().values()
            times = json.loads((trial / "transcript.jsonl").read_text())
            if len((trial / "cli.log").read_text().splitlines()) != rounds * len(times):
                raise SystemExit("cli.log lacks some of the calls")
        for name, both in times.items():
            direct, shimmed = (statistics.median(seconds) * 1000 for seconds in both)
            print(f"{f'{sandbox}, {name}':<44}{shimmed / direct:7.2f}x{shimmed - direct:+8.2f} ms a call (median)")


if __name__ == "__main__":
    main()
