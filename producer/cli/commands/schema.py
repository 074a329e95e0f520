from typing import Annotated, Literal

from typer import Argument

from evalfleet.producer.api.requests import RowsRequest, SuiteRequest
from evalfleet.producer.cli import flags
from evalfleet.producer.cli.output import print_json
lazy from evalfleet.producer.planning.schemas import build_config_schema, build_file_schema


def main(
    file: Annotated[
        Literal["task", "suite", "config"], Argument(metavar="task|suite|config", help="Which file to describe.")
    ],
    store: flags.UnusedStore = None,
    broker: flags.UnusedBroker = None,
    as_json: flags.Json = False,
) -> None:
    """Print the JSON Schema of task.yaml, suite.yaml or a --config file.

    \b
    Example:
      evalfleet schema task > my-suite/task.schema.json
    Then, for an editor to check and complete a task.yaml, start it with:
      # yaml-language-server: $schema=../task.schema.json
    """

    print_json(build_config_schema([SuiteRequest, RowsRequest]) if file == "config" else build_file_schema(file))
