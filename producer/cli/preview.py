"""Printing the result of --dry-run."""

import sys

from evalfleet.producer.api.run import Run
from evalfleet.producer.cli.output import print_json, suppress_broken_pipe
from evalfleet.producer.cli.terminal import print_blocks
from evalfleet.reports.views.preview import build_preview_report


def print_preview(run: Run, as_json: bool) -> None:
    assert run.preview
    with suppress_broken_pipe(sys.stdout):
        if as_json:
            print_json(run.preview.model_dump())
        else:
            print_blocks(build_preview_report(run.preview))
