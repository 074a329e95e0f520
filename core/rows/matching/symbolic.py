"""Comparison of LaTeX expressions by math-verify.

It runs in a child process: SymPy takes seconds to import, and an answer such as 9^{9^{9^9}} never finishes evaluating.
"""

import atexit
import json
import signal
import subprocess
import sys
import threading
from contextlib import suppress

from evalfleet.records.verdict import NoVerdictError

CPU_TIMEOUT_SECONDS = 5.0
_DECIMAL_PLACES = 12


class _Comparer:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        atexit.register(self.close)

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()

    def compare(self, expected: str, answer: str) -> bool:
        with self._lock:
            process = self._process = self._process or subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,
            )
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):
                process.stdin.write(json.dumps([expected, answer, CPU_TIMEOUT_SECONDS]).encode() + b"\n")
            if reply := process.stdout.readline():
                return bool(json.loads(reply))
            exit_code = process.wait()
            self.close()
        is_timeout = exit_code == -signal.SIGPROF
        cause = f"timed out after {CPU_TIMEOUT_SECONDS:g}s of CPU time" if is_timeout else f"exited with {exit_code}"
        raise NoVerdictError(f"math-verify {cause} while comparing {answer[:100]} with {expected[:100]}")


are_equivalent = _Comparer().compare


def _serve_requests() -> None:
    from math_verify import LatexExtractionConfig, parse, verify

    for line in sys.stdin:
        *expressions, timeout = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, timeout)  # the default action of SIGPROF ends this process
        expected, answer = (
            parse(rf"\boxed{{{text}}}", [LatexExtractionConfig()], extraction_mode="first_match", parsing_timeout=None)
            for text in expressions
        )
        is_equal = verify(expected, answer, float_rounding=_DECIMAL_PLACES, timeout_seconds=None)
        print(json.dumps(bool(is_equal)), flush=True)


if __name__ == "__main__":
    _serve_requests()
