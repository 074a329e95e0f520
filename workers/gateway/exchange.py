"""One call through the gateway: admission, retries before the first byte, and the relay of the response."""

import asyncio
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from evalfleet.llm.client import parse_retry_after
from evalfleet.llm.errors import ApiError, ApiErrorKind
from evalfleet.llm.json_object import parse_object
from evalfleet.network.hosts import parse_host
from evalfleet.network.proxy import get_upstream_proxy
from evalfleet.records.model_calls import ModelCall
from evalfleet.retry import RetryPolicy, call_with_retry_async
from evalfleet.workers.gateway.apis import create_reply, request_stream_usage
from evalfleet.workers.gateway.outcome import Observation, Silence
from evalfleet.workers.gateway.services import Services
from evalfleet.workers.gateway.streams import DocumentReader, EventReader, KeyFilter

HOP_HEADERS = frozenset(
    "connection keep-alive proxy-authorization proxy-connection te trailer transfer-encoding upgrade".split()
)
UPSTREAM_ERRORS = aiohttp.ClientError, OSError
_MAX_ERROR_BYTES, _MAX_ERROR_LENGTH, _MAX_NAME_LENGTH = 1 << 20, 2000, 200
# Before the first reply nothing is paid for, so a wrong base URL is reported sooner. Rate limits last a minute.
_INITIAL_TIMEOUT_FRACTION, _INITIAL_RATE_LIMIT_FRACTION = 0.1, 0.25
_MIN_RETRY_DELAY_SECONDS = 0.05
_REFUSAL_MESSAGES = {
    "max_trial_cost": "This trial has spent its --max-trial-cost.",
    "max_cost": "This run has spent its --max-cost.",
    "unpriced": "The model's price is unknown, so --max-trial-cost cannot be enforced.",
}


@dataclass
class UpstreamRequest:
    session: aiohttp.ClientSession
    method: str
    url: URL
    headers: CIMultiDict[str]
    body: bytes

    async def send(self) -> aiohttp.ClientResponse:
        proxy = get_upstream_proxy(parse_host(str(self.url.origin())), self.url.scheme)
        return await self.session.request(
            self.method, self.url, headers=self.headers, data=self.body or None, allow_redirects=False, proxy=proxy
        )


class _FailedRequestError(Exception):
    def __init__(self, error: ApiError, response: web.Response, seconds: float) -> None:
        self.error, self.response, self.seconds = error, response, seconds
        self.retry_after = parse_retry_after(response.headers)


class _RefusedRequestError(Exception):
    pass


def build_error_response(status: int, message: str) -> web.Response:
    """The body suits each of the four APIs' clients."""
    body = {"type": "error", "error": {"type": "gateway_error", "code": status, "message": message}}
    return web.json_response(body, status=status, headers={"x-should-retry": "false"})


def copy_response_headers(response: aiohttp.ClientResponse, key_filter: KeyFilter) -> CIMultiDict[str]:
    omitted = HOP_HEADERS | {"content-encoding", "content-length"}  # the client session decompresses
    headers = ((name, value) for name, value in response.raw_headers if name.decode().lower() not in omitted)
    return CIMultiDict((name.decode(), key_filter.mask(value).decode(errors="replace")) for name, value in headers)


class Exchange:
    def __init__(self, services: Services, request: web.BaseRequest, upstream: UpstreamRequest, is_own: bool) -> None:
        """`is_own` means that the request carries the caller's own credentials, and not the worker's key."""
        self._services, self._request, self._upstream = services, request, upstream
        self._observation = Observation() if is_own else services.observation
        self._reply, self._key_filter = create_reply(request.path), KeyFilter(services.keys)
        self._start_time = self._last_activity_time = time.monotonic()
        self._retried_error: ApiError | None = None
        self._is_recorded = False
        self.abandon_time = float("inf")
        """When the caller disconnected."""
        body = parse_object(upstream.body)
        model = body.get_str("model") or request.path.partition("/models/")[2].partition(":")[0]
        host, path = str(parse_host(str(upstream.url.origin()))), request.path[:_MAX_NAME_LENGTH]
        self._call = ModelCall(host=host, path=path, requested_model=model[:_MAX_NAME_LENGTH] or None)
        self._original_body, self._hide_usage = upstream.body, False
        if amended_body := request_stream_usage(body, self._reply):
            upstream.body, self._hide_usage = amended_body, True
        if services.conversation:
            services.conversation.add_request(body, self._reply)

    async def run(self) -> web.StreamResponse:
        self._observation.call_count += 1
        try:
            async with await self._send_with_retry() as response:
                return await self._relay_response(response)
        except _RefusedRequestError as refusal:
            self._call.status, self._call.error = 402, str(refusal)
            return build_error_response(402, str(refusal))
        except _FailedRequestError as failure:
            self._call.status, self._call.error = failure.response.status, failure.error.message
            if self._reply.is_generation or failure.error.status == 401:
                self._observation.record_error(failure.error, is_exhausted=failure.error.policy.retry)
            return failure.response
        except asyncio.CancelledError:
            self._record_cancellation()
            raise
        finally:
            self._record_call()

    async def _send_with_retry(self) -> aiohttp.ClientResponse:
        meter, observation, timeout = self._services.meter, self._observation, self._services.retry_timeout
        wait = ExitStack()

        def should_retry(failure: Exception) -> bool:
            if not isinstance(failure, _FailedRequestError) or not failure.error.policy.retry:
                return False
            if not self._reply.is_generation and failure.error.status == 501:
                return False
            observation.outage_start = observation.outage_start or time.monotonic()
            is_rate_limit = failure.error.kind is ApiErrorKind.RATE_LIMITED
            fraction = _INITIAL_RATE_LIMIT_FRACTION if is_rate_limit else _INITIAL_TIMEOUT_FRACTION
            limit = timeout if observation.has_reply else timeout * fraction
            return time.monotonic() - observation.outage_start < limit and (failure.retry_after or 0) <= timeout

        def start_wait(failure: Exception, attempt_number: int) -> None:
            assert isinstance(failure, _FailedRequestError)
            self._retried_error = failure.error
            self._call.retried_statuses.append(failure.response.status)
            meter.add_wait(self._call, failure.seconds)
            wait.enter_context(meter.measure_wait(self._call))

        def get_delay(failure: Exception) -> float | None:
            seconds = failure.retry_after if isinstance(failure, _FailedRequestError) else None
            return None if seconds is None else max(seconds, _MIN_RETRY_DELAY_SECONDS)

        async def send() -> aiohttp.ClientResponse:
            wait.close()
            await self._wait_for_admission()
            return await self._send_request()

        policy = RetryPolicy(
            timeout=2 * timeout, initial_delay=timeout / 1200, max_delay=timeout / 30, jitter=True, get_delay=get_delay
        )
        with wait:
            return await call_with_retry_async(send, policy, retry_on=should_retry, on_retry=start_wait)

    async def _wait_for_admission(self) -> None:
        meter = self._services.meter
        if meter.needs_admission:
            self._last_activity_time = float("inf")  # the server is not silent while it has no request
            with meter.measure_wait(self._call):
                admission = await asyncio.wrap_future(meter.admit_request())
                if isinstance(admission, str):
                    self._services.observation.record_refusal(admission)
                    raise _RefusedRequestError(_REFUSAL_MESSAGES[admission])
                await asyncio.sleep(admission)

    async def _send_request(self) -> aiohttp.ClientResponse:
        start_time = self._last_activity_time = time.monotonic()
        try:
            response = await self._upstream.send()
            if response.status < 300:
                return response
            async with response:
                body = bytearray()
                while len(body) < _MAX_ERROR_BYTES and (chunk := await response.content.readany()):
                    body += chunk
        except UPSTREAM_ERRORS as error:
            cause = error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
            if isinstance(error, aiohttp.ClientConnectorCertificateError):
                cause = f"{error.certificate_error}; name its authority in the worker's SSL_CERT_FILE"
            status, message = 502, f"cannot connect to {self._call.host}: {cause}"
            result = build_error_response(status, message)
        else:
            if self._hide_usage and response.status in (400, 422) and b"stream_options" in body:
                self._upstream.body, self._hide_usage = self._original_body, False  # this server has no such option
                return await self._send_request()
            content, status = self._key_filter.mask(bytes(body)), response.status
            message = f"{self._call.host} answered {status}: {content.decode(errors='replace')[:_MAX_ERROR_LENGTH]}"
            result = web.Response(
                status=status, headers=copy_response_headers(response, self._key_filter), body=content
            )
        api_error = ApiError(message, status, follows_reply=self._observation.has_reply)
        raise _FailedRequestError(api_error, result, time.monotonic() - start_time)

    async def _relay_response(self, upstream: aiohttp.ClientResponse) -> web.StreamResponse:
        self._call.status, self._retried_error, self._last_activity_time = upstream.status, None, time.monotonic()
        is_stream = upstream.content_type == "text/event-stream"
        reader = EventReader(self._reply, hide_usage=self._hide_usage) if is_stream else DocumentReader(self._reply)
        response = web.StreamResponse(status=upstream.status, headers=copy_response_headers(upstream, self._key_filter))
        if not (is_stream and self._hide_usage) and "Content-Encoding" not in upstream.headers:
            response.content_length = upstream.content_length
        with suppress(OSError):
            await response.prepare(self._request)
        is_last = False
        while not is_last:
            try:
                chunk = await upstream.content.readany()
            except UPSTREAM_ERRORS:
                self._finish_reply()
                if self._request.transport:
                    self._request.transport.abort()  # the caller must not take the response for complete
                return response
            self._last_activity_time, is_last = time.monotonic(), upstream.content.at_eof()
            visible = reader.feed(chunk) + (reader.close() if is_last else b"")
            if is_last or self._reply.is_complete:  # before the caller can send its next request
                self._finish_reply()
            # If the caller has left, read on: usage comes last, and the tokens are billed.
            with suppress(OSError):
                await response.write(self._key_filter.feed(visible, is_last=is_last))
        return response

    def _finish_reply(self) -> None:
        reply = self._reply
        if self._is_recorded:
            return
        if reply.error or not reply.has_stopped:
            detail = self._key_filter.mask(reply.error.encode()).decode()[:_MAX_ERROR_LENGTH]
            self._call.error = detail or "the response ended before the reply was complete"
            if reply.is_generation:
                self._observation.record_error(ApiError(self._call.error, follows_reply=self._observation.has_reply))
        elif reply.is_generation:
            self._observation.record_reply(is_refusal=reply.is_refusal)
        self._record_call()

    def _record_cancellation(self) -> None:
        if self._reply.has_stopped:
            self._finish_reply()
        elif self._reply.is_generation and not self._is_recorded:
            self._call.cancelled = True
            if self._retried_error:
                self._call.error = self._retried_error.message
                self._observation.record_error(self._retried_error)
            elif (seconds := min(time.monotonic(), self.abandon_time) - self._last_activity_time) > 0:
                self._observation.record_silence(Silence(self._call.host, seconds, self._call.status is not None))

    def _record_call(self) -> None:
        if not self._is_recorded:
            self._is_recorded, call, reply = True, self._call, self._reply
            call.seconds, call.wait_seconds = round(time.monotonic() - self._start_time, 4), round(call.wait_seconds, 4)
            model = self._key_filter.mask(reply.model.encode()).decode()[:_MAX_NAME_LENGTH]
            call.model, call.usage = model or call.requested_model, reply.usage
            if self._services.conversation:
                self._services.conversation.add_reply(reply)
            self._services.meter.record_call(call, reply)

    @property
    def is_sent(self) -> bool:
        """Whether the server may be generating, and billing, a reply."""
        return self._retried_error is None and self._last_activity_time < float("inf")
