import os
import signal
import threading
from typing import Annotated

from typer import Exit, Option

from evalfleet.producer.cli import flags
from evalfleet.producer.cli.output import configure_service_logging
lazy from evalfleet.producer.api.run import get_store_url
lazy from evalfleet.producer.dispatch.dispatcher import Dispatcher
lazy from evalfleet.reports.analysis.gate import EXIT_INCOMPLETE
lazy from evalfleet.workers.fleet.worker import run_worker
lazy from evalfleet.workers.runtime.children import choose_slot_count
lazy from evalfleet.workers.runtime.machine import open_machine


def main(
    broker: flags.RequiredBroker,
    slots: Annotated[
        int | None,
        Option(min=1, max=256, metavar="N", help="Concurrent trials. [default: one for each 1.5 GiB, up to 32]"),
    ] = None,
    name: Annotated[
        str | None,
        Option("--name", envvar="EVALFLEET_WORKER_NAME", help="Unique in the fleet. [default: HOST-PID]"),
    ] = None,
    sandbox_ack: flags.SandboxAck = False,
    exit_with_stdin: Annotated[bool, Option("--exit-with-stdin", hidden=True)] = False,
    store: flags.StoreUrl = flags.DEFAULT_STORE,
) -> None:
    """Run a fleet's trials on this machine. SIGTERM drains; a second signal requeues running trials.

    \b
    Example:
      evalfleet worker --slots 4 --broker redis://host --store s3://bucket/evals
    """
    configure_service_logging()
    if exit_with_stdin:
        threading.Thread(target=_drain_at_end_of_stdin, daemon=True).start()
    dispatcher = Dispatcher(get_store_url(store), broker)
    assert dispatcher.registry is not None
    slots = slots or choose_slot_count()
    with open_machine(dispatcher.store, dispatcher.settings, slots, sandbox_ack) as machine:
        machine.name = name or machine.name
        if not run_worker(machine, dispatcher.registry, slots):
            raise Exit(EXIT_INCOMPLETE)


def _drain_at_end_of_stdin() -> None:
    """A local autoscaler holds the other end. If it is killed, nothing else would remove this worker."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)
