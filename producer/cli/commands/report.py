import sys
from typing import Annotated

from typer import Option

from evalfleet.errors import UsageError
from evalfleet.producer.cli import flags
lazy from evalfleet.producer.api.run import load_run
lazy from evalfleet.producer.cli.terminal import print_blocks
lazy from evalfleet.reports.formats.markdown import render_markdown
lazy from evalfleet.reports.formats.spreadsheet import write_csv
lazy from evalfleet.reports.stored_reports import render_report_files
lazy from evalfleet.reports.views.groups import GroupsView, build_groups_report
lazy from evalfleet.runs.case_fields import CaseFields


def main(
    run: flags.RunName,
    markdown: Annotated[bool, Option("--markdown", help="Print Markdown, for a pull request.")] = False,
    csv: Annotated[bool, Option("--csv", help="Print a line for each trial.")] = False,
    junit: Annotated[bool, Option("--junit", help="Print JUnit XML.")] = False,
    by: Annotated[
        str | None, Option("--by", metavar="tag|FIELD", help="Print the rates for each tag or value.")
    ] = None,
    store: flags.StoreUrl = flags.DEFAULT_STORE,
    broker: flags.UnusedBroker = None,
    as_json: flags.Json = False,
) -> None:
    """Show a run's report, even before the run ends.

    Exits 0 whatever the run's verdict; `status --wait` exits as the run did.

    \b
    Examples:
      evalfleet report latest
      evalfleet report latest --by tag
      evalfleet report latest --csv > trials.csv
      evalfleet report latest --markdown | gh pr comment --body-file -
    """
    if markdown + csv + junit + as_json > 1:
        raise UsageError("give only one of --markdown, --csv, --junit and --json")
    if by is not None and (csv or junit):
        raise UsageError("--by goes with --markdown or --json; --csv already has the tags and fields of each trial")
    loaded = load_run(run, store=store)
    if by is not None:
        _print_groups(loaded.compute_groups(by), markdown=markdown, as_json=as_json)
    elif as_json:
        sys.stdout.buffer.write(loaded.results.encode())
    elif csv:
        write_csv(*loaded.load_outcomes(), sys.stdout, CaseFields(loaded.store, loaded.plan))
    elif junit:
        files = render_report_files(loaded.store, loaded.plan, *loaded.load_outcomes())
        sys.stdout.buffer.writelines(next(chunks for name, chunks in files if name == "junit.xml"))
    elif markdown:
        print(render_markdown(loaded.render_report().page), end="")
    else:
        print_blocks(loaded.render_report().terminal)


def _print_groups(view: GroupsView, *, markdown: bool, as_json: bool) -> None:
    if as_json:
        print(view.model_dump_json(indent=2))
    elif markdown:
        print(render_markdown(build_groups_report(view)), end="")
    else:
        print_blocks(build_groups_report(view))
