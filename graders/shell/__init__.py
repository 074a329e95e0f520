"""Static analysis of the commands that a shell script would execute.

The parser is custom because tree-sitter-bash 0.25 misparses common input: it joins the line after a three-stage
pipeline onto the pipeline, ends a heredoc at any line that starts with its delimiter, and drops `cat <<E; b`.
"""

from evalfleet.graders.shell.commands import UNKNOWN, SimpleCommand, get_files_read
from evalfleet.graders.shell.interpreter import Interpreter

__all__ = ["UNKNOWN", "Interpreter", "SimpleCommand", "extract_commands", "get_files_read"]


def extract_commands(script: str, cwd: str = "/workspace") -> list[SimpleCommand]:
    """Return the simple commands that bash would execute for `script`, in order."""
    return Interpreter(cwd).run_script(script)
