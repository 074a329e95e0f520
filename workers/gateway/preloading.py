"""Loading what a gateway needs before slots are forked, so that they share that memory."""

import importlib

from evalfleet.llm.prices import compute_call_cost
from evalfleet.records.evidence import Usage
from evalfleet.records.model_calls import ModelCall
from evalfleet.workers.gateway.tls import get_client_context, get_server_context

# With fewer slots, the saving is not worth half a second of start-up for a run that may make no call.
_MIN_SLOT_COUNT = 12


def preload_gateway(slot_count: int) -> None:
    get_server_context("localhost")
    if slot_count >= _MIN_SLOT_COUNT:
        for module in ("evalfleet.workers.gateway.server", "tenacity"):
            importlib.import_module(module)
        get_client_context()
        compute_call_cost("gpt-4.1", Usage(input=1))
        ModelCall.model_rebuild()
