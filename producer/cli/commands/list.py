from evalfleet.producer.cli import flags
from evalfleet.producer.cli.output import print_json
lazy from evalfleet.producer.cli.terminal import print_blocks
lazy from evalfleet.producer.planning.arguments import split_names
lazy from evalfleet.producer.planning.suite_plan import read_suite, select_tasks
lazy from evalfleet.reports.formats.document import Block, Heading, Table
lazy from evalfleet.workers.trials.harbor.checks import list_unsupported_features


def main(
    suite: flags.SuitePath,
    task: flags.TaskIds = None,
    tag: flags.Tags = None,
    store: flags.UnusedStore = None,
    broker: flags.UnusedBroker = None,
    as_json: flags.Json = False,
) -> None:
    """Check a suite and list its tasks.

    \b
    Example:
      evalfleet list tasks/smoke
    """

    loaded = read_suite(suite)
    tasks = select_tasks(loaded, split_names(task), split_names(tag))
    if as_json:
        listed = [item.model_dump(mode="json", exclude={"shipped", "digests"}) for item in tasks]
        print_json({"name": loaded.name, "tasks": listed, "ablations": list(loaded.ablations)})
        return
    rows = [
        [item.name, *map(", ".join, (item.tags, [grader.id for grader in item.graders], item.solutions))]
        for item in tasks
    ]
    blocks: list[Block] = [Table(["Task", "Tags", "Graders", "Solutions"], rows)]
    unsupported = [[item.name, ", ".join(features)] for item in tasks if (features := list_unsupported_features(item))]
    if unsupported:
        blocks += [Heading("Tasks that cannot run"), Table(["Task", "Unsupported"], unsupported)]
    print_blocks(blocks)
