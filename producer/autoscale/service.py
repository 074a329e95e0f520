"""The autoscaler's main loop."""

import logging
import time
from collections.abc import Callable

from evalfleet.producer.autoscale.local import LocalWorkers
from evalfleet.producer.autoscale.scaler import Scaler

logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.1


def run_autoscaler(
    scaler: Scaler, interval: float, local: LocalWorkers | None, get_stop_count: Callable[[], int]
) -> None:
    """Run `scaler` every `interval` seconds until `get_stop_count`, the number of stop requests so far, is positive.

    Each stop request is forwarded to the `local` workers, and they are awaited. A cloud group is left unchanged.
    """
    logger.info("autoscaler is ready")
    try:
        next_run_time = 0.0
        while not get_stop_count():
            if time.monotonic() >= next_run_time:
                scaler.reconcile()
                next_run_time = time.monotonic() + interval
            time.sleep(_POLL_SECONDS)
    finally:
        forwarded_count = 0
        while local and not (forwarded_count and local.is_stopped()):
            if forwarded_count < max(get_stop_count(), 1):
                forwarded_count += 1
                local.stop_workers()
            time.sleep(_POLL_SECONDS)
