from dataclasses import asdict, is_dataclass
from typing import Annotated

from typer import Argument

from evalfleet.producer.cli import flags
from evalfleet.producer.cli.output import print_json
lazy from evalfleet.producer.api.run import load_run
lazy from evalfleet.producer.cli.terminal import print_blocks
lazy from evalfleet.reports.views.trial_report import build_row_report, build_trial_report
lazy from evalfleet.reports.views.trial_view import TRIAL_PARTS, TrialView, find_row, find_trial_or_rerun

TrialName = Annotated[
    str, Argument(metavar="TRIAL", help="A trial's id, a unique prefix of it, a task's name or a row's id.")
]


def main(
    run: flags.RunName,
    trial: TrialName,
    store: flags.StoreUrl = flags.DEFAULT_STORE,
    broker: flags.UnusedBroker = None,
    as_json: flags.Json = False,
) -> None:
    """Show one trial: its prompt, transcript, changes and verdicts.

    \b
    Examples:
      evalfleet show latest fix-parser
      evalfleet show 20270102-1310 fix-parser.claude.2 | less
    """

    loaded = load_run(run, store=store)
    plan = loaded.plan
    if plan.rows:
        row = find_row(loaded.store, plan, trial)
        if as_json:
            print_json({"run": plan.run, **row._asdict()})
        else:
            print_blocks(build_row_report(plan.run, row))
        return
    view = TrialView(loaded.store, *find_trial_or_rerun(loaded.store, plan, trial))
    if as_json:
        lists = {
            part: [asdict(item) if is_dataclass(type(item)) else item for item in view.iter_part(part)]
            for part in TRIAL_PARTS
        }
        print_json(view.to_document() | lists)
    else:
        print_blocks(build_trial_report(view))
