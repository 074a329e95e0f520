from typing import Annotated

from typer import Argument, Exit, Option

from evalfleet.errors import UsageError
from evalfleet.producer.cli import flags
from evalfleet.producer.cli.output import print_json
lazy from evalfleet.producer.api.comparison import compare_runs
lazy from evalfleet.producer.cli.conclusion import append_step_summary, install_interrupt_handlers
lazy from evalfleet.producer.cli.terminal import print_blocks
lazy from evalfleet.reports.formats.markdown import render_markdown


def main(
    base: Annotated[str, Argument(metavar="BASE", help="A run, a results.json or a verdicts.jsonl.")],
    new: Annotated[str, Argument(metavar="NEW", help="Another, to judge against BASE.")],
    base_arm: Annotated[str | None, Option(metavar="ARM", help="The arm of BASE, by name or number.")] = None,
    new_arm: Annotated[str | None, Option(metavar="ARM", help="The arm of NEW, by name or number.")] = None,
    allow_mismatch: flags.AllowMismatch = False,
    confirm: Annotated[bool, Option("--confirm", help="Rerun the regressions that chance could explain.")] = False,
    max_reruns: Annotated[
        int | None, Option(metavar="N", help="Reruns of each arm. [default: its trial count, from 60 to 10,000]")
    ] = None,
    max_cost: Annotated[
        float | None, Option(metavar="USD", help="Start no more reruns once NEW, with its reruns, has cost this.")
    ] = None,
    jobs: Annotated[int | None, Option("-j", "--jobs", metavar="N", max=256, help="Concurrent local reruns.")] = None,
    detach: Annotated[bool, Option("--detach", help="Return once the reruns are enqueued. Needs --broker.")] = False,
    sandbox_ack: flags.SandboxAck = False,
    markdown: Annotated[bool, Option("--markdown", help="Print Markdown, for a pull request.")] = False,
    store: flags.StoreUrl = flags.DEFAULT_STORE,
    broker: flags.Broker = None,
    as_json: flags.Json = False,
) -> None:
    """Compare two runs case by case.

    Exits 1 on a regression or a significant drop. Exits 3 if errors or missing trials could hide one, or if chance
    could explain every regression; --confirm then reruns those cases. Without it, nothing runs.

    \b
    Examples:
      evalfleet diff 20270102-1310 latest
      evalfleet diff 20270102-1310 latest --confirm
      evalfleet diff baseline/verdicts.jsonl latest --markdown
      evalfleet diff latest latest --base-arm claude --new-arm codex
    """
    if markdown and as_json:
        raise UsageError("give --markdown or --json, not both")
    if confirm:
        install_interrupt_handlers()
    comparison = compare_runs(
        base,
        new,
        base_arm=base_arm,
        new_arm=new_arm,
        allow_mismatch=allow_mismatch,
        store=store,
        confirm=confirm,
        max_reruns=max_reruns,
        max_cost=max_cost,
        broker=broker,
        detach=detach,
        jobs=jobs,
        sandbox_ack=sandbox_ack,
    )
    append_step_summary(comparison.page)
    if as_json:
        print_json(comparison.to_dict())
    elif markdown:
        print(render_markdown(comparison.page), end="")
    else:
        print_blocks(comparison.terminal)
    raise Exit(comparison.exit_code)
