"""The `evalfleet` command. Each module of commands/ is one subcommand."""

import atexit
import gc
import importlib
import os
import pkgutil
import sys
import traceback
from collections import Counter
from typing import Annotated, Any, override

import typer
from typer.core import TyperCommand, TyperOption

from evalfleet.errors import StoreError, UsageError
from evalfleet.producer.cli import commands
from evalfleet.producer.cli.output import configure_logging, print_status
from evalfleet.version import __version__


class SingleValueCommand(TyperCommand):
    """Rejects a repeated single-valued option, of which the parser would silently keep the last value."""

    @override
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:  # true during shell completion
            _, _, occurrences = self.make_parser(ctx).parse_args(list(args))
            for option, count in Counter(occurrences).items():
                if count > 1 and isinstance(option, TyperOption) and not (option.multiple or option.is_flag):
                    ctx.fail(f"{'/'.join(option.opts)} takes one value, but was given {count} times.")
        return super().parse_args(ctx, args)


_TYPER_INTERRUPT_EXIT_CODE = 130


def _show_version(requested: bool) -> None:
    if requested:
        print(f"evalfleet {__version__}")
        raise typer.Exit


def _describe_program(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Find out whether a change made a coding agent or a prompt better or worse.

    \b
    Start here:
      evalfleet init my-suite
      evalfleet calibrate my-suite
      evalfleet run my-suite --agent claude --trials 5
      evalfleet view

    Exit codes: 0 passed, 1 the gate failed, 2 bad usage or input, 3 errors remain or the run is incomplete.
    """


def build_app(command_name: str = "") -> typer.Typer:
    """If `command_name` is a command, build only that one, since building them all slows every start."""
    app = typer.Typer(
        callback=_describe_program,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    modules = {module.name.replace("_", "-"): module.name for module in pkgutil.iter_modules(commands.__path__)}
    for name in [command_name] if command_name in modules else modules:
        app.command(name, cls=SingleValueCommand)(importlib.import_module(f"{commands.__name__}.{modules[name]}").main)
    return app


def main() -> None:
    # Imports make many objects and few cycles. Collecting them was a sixth of a short command.
    gc.set_threshold(250_000, 20)
    atexit.register(gc.freeze)
    configure_logging()
    try:
        build_app(*sys.argv[1:2])(prog_name="evalfleet")
    except (UsageError, StoreError, OSError) as error:
        print_status(f"error: {error}")
        sys.exit(2 if isinstance(error, UsageError) else 3)
    except SystemExit as exit_request:
        is_interrupted = exit_request.code == _TYPER_INTERRUPT_EXIT_CODE or isinstance(
            exit_request.__context__, BrokenPipeError
        )
        sys.exit(3 if is_interrupted else exit_request.code)
    except Exception as error:
        if type(error).__module__.startswith(("redis.", "kombu.")):
            print_status(f"error: the broker failed: {error}")
            sys.exit(3)
        # Python's own exit code is 1, which would read as a failed gate.
        print_status(traceback.format_exc())
        os._exit(3)
