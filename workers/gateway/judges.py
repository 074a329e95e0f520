"""The gateway of a grader that calls a judge."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from evalfleet.errors import HarnessError
from evalfleet.llm.providers import PROVIDERS, UNGRANTED_URL
from evalfleet.network.access import NetworkAccess
from evalfleet.sandbox.base import Sandbox
from evalfleet.workers.gateway.meter import MeterOptions
from evalfleet.workers.gateway.routes import Route, Routing, build_routing
from evalfleet.workers.gateway.session import Gateway
from evalfleet.workers.runtime.context import JobContext


class JudgeGateway(Gateway):
    """Implements the graders' `JudgeAccess`."""

    def __init__(self, context: JobContext, routing: Routing) -> None:
        super().__init__(context, routing, MeterOptions(limits=context.run_limits))
        self._start_time = time.monotonic()

    @property
    def missing_keys(self) -> list[str]:
        return self.observation.missing_keys

    @property
    def has_reply(self) -> bool:
        return self.observation.has_reply

    def find_error(self, *, has_succeeded: bool) -> HarnessError | None:
        self.close()
        observation, seconds = self.observation, time.monotonic() - self._start_time - self.wait_seconds
        if observation.misuse and not observation.call_count:
            return HarnessError(f"it could not call its judge: {observation.misuse}", model_api=True)
        # Unlike an agent's, a judge's rejected request is never the fault of the work that is graded.
        if error := observation.find_api_error(has_succeeded=has_succeeded, seconds=seconds) or observation.last_error:
            message = f"its judge's API {error.describe(self.key_names or 'its key')}"
            return HarnessError(message, temporary=error.policy.retry, model_api=True)
        return None


@contextmanager
def open_judge_gateway(
    context: JobContext,
    variables: Mapping[str, str],
    sandbox: Sandbox | None,
    network: NetworkAccess | None,
    missing_keys: Sequence[str],
    other_urls: Sequence[str],
    on_cost: Callable[[float], object] = lambda cost: None,
) -> Iterator[JudgeGateway]:
    routing = build_routing(variables, other_urls=other_urls)
    for name in missing_keys:
        urls = [provider.default_url for provider in PROVIDERS.values() if name in provider.keys]
        routes = [Route(url, url, is_granted=False) for url in (*urls, UNGRANTED_URL)]
        routing.routes += routes
        routing.add_key(name, "", routes)
    gateway = JudgeGateway(context, routing)
    try:
        with gateway:
            if sandbox and network:
                network.hosts += [str(route.host) for route in routing.routes]
                gateway.attach(sandbox, network)
            yield gateway
    finally:
        on_cost(gateway.meter.totals.known_cost)
