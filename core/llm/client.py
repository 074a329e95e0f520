"""HTTP client for a model API. It sends single requests; the caller retries."""

import json
import re
import time
import urllib.request
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import aiohttp
from pydantic_core import from_json, to_json
from yarl import URL

from evalfleet.errors import mask_passwords
from evalfleet.llm.endpoint import resolve_endpoint
from evalfleet.llm.errors import ERROR_POLICIES, ApiErrorKind, CallError, CallErrorKind, classify_api_error
from evalfleet.llm.wire import CHAT_COMPLETIONS, RESPONSES, Json, ModelReply, ModelRequest, WireFormat, get_wire_format
from evalfleet.records.plan import TOKEN_LIMIT_ALIASES, omit_settings
from evalfleet.version import __version__

_OPTIONAL_FIELDS = ("temperature", "seed")
_UNSUPPORTED = re.compile(r"unsupported|not supported|unrecognized|unknown|not permitted|deprecated", re.IGNORECASE)
_RESPONSES_ONLY = re.compile(r"v1/responses|responses (api|endpoint)|not a chat model", re.IGNORECASE)
_SCHEMA_ERROR = re.compile(r"response_format|output_config|json.schema|structured.output", re.IGNORECASE)
_MAX_JSON_ESCAPE_BYTES = 6


class SettingRejectedError(Exception):
    """The server rejected an optional field or the endpoint, and the next request is adapted."""


class ModelClient:
    def __init__(
        self, model: str, settings: Json, max_reply_bytes: int, gateway_variables: Mapping[str, str] | None = None
    ) -> None:
        """`gateway_variables` hold a base URL on loopback and a placeholder key, in place of the environment's."""
        self.model, self._wire, self._variables = model, get_wire_format(model), gateway_variables
        endpoint = resolve_endpoint(model, self._wire, self._variables)
        self._url, self._key = URL(endpoint.url), endpoint.key
        self._is_chat_model = self._wire is CHAT_COMPLETIONS
        self._base_body = {"model": model.partition("/")[2], **settings}
        self._max_body_bytes = max_reply_bytes * _MAX_JSON_ESCAPE_BYTES + (1 << 16)
        self.rejected_fields: set[str] = set()
        self._accepted_fields: set[str] = set()
        headers = {"Content-Type": "application/json", "User-Agent": f"evalfleet/{__version__}"}
        # aiohttp's trust_env would look the proxy up again, on a thread, for every request.
        is_direct = gateway_variables or urllib.request.proxy_bypass(self._url.host or "")
        self._proxy = None if is_direct else urllib.request.getproxies().get(self._url.scheme)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers=headers | self._wire.build_headers(self._key),
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def close(self) -> None:
        await self._session.close()

    async def send_request(self, request: ModelRequest) -> ModelReply:
        wire = self._wire  # another call may switch it while this one waits
        fields = self._base_body | wire.build_body(request)
        body = omit_settings(fields, self.rejected_fields) if self.rejected_fields else fields
        if request.seed_offset and isinstance(body.get("seed"), int):
            body["seed"] += request.seed_offset
        data, content = to_json(body), bytearray()
        try:
            # A redirect would carry the key to another host.
            async with self._session.post(self._url, data=data, allow_redirects=False, proxy=self._proxy) as response:
                while len(content) <= self._max_body_bytes and (chunk := await response.content.readany()):
                    content += chunk
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise CallError("temporary", self._mask_key(f"cannot reach {self.model}: {error}")) from None
        if response.status == 200:
            if len(content) > self._max_body_bytes:
                return ModelReply("", "limit")
            with suppress(ValueError, LookupError, TypeError, AttributeError):
                reply = wire.parse_reply(_parse_json(content))
                self._accepted_fields.update(body)
                return reply
        text = self._mask_key(content[:20_000].decode(errors="replace"))
        if self._is_chat_model and wire is not RESPONSES and response.status in (400, 404):
            self._switch_to_responses(text)
        return self._handle_error(wire, request, body, response, text)

    def _switch_to_responses(self, error_text: str) -> None:
        """Raise `SettingRejectedError` if `error_text` says that only the Responses API serves the model."""
        if self._wire is not RESPONSES and not self._accepted_fields and _RESPONSES_ONLY.search(error_text):
            self._wire, self._url = RESPONSES, URL(resolve_endpoint(self.model, RESPONSES, self._variables).url)
            self._base_body = RESPONSES.convert_settings(self._base_body)
            self.rejected_fields.add("seed")
        if self._wire is RESPONSES:
            raise SettingRejectedError

    def _handle_error(
        self, wire: WireFormat, request: ModelRequest, body: Json, response: aiohttp.ClientResponse, text: str
    ) -> ModelReply:
        """Return a reply to grade if the request's content caused the error. Raise otherwise."""
        status, kind, message = response.status, classify_api_error(response.status, text), _extract_message(text)
        policy = ERROR_POLICIES[kind]
        if policy.ending:
            return ModelReply("", policy.ending, message)
        call_kind: CallErrorKind = (
            "throttled" if kind is ApiErrorKind.RATE_LIMITED else "temporary" if policy.retry else "row"
        )
        # After a successful reply, the key and the model name are known to be valid, unless the key is revoked.
        if policy.stop_arm and (not self._accepted_fields or status == 401 or kind is ApiErrorKind.QUOTA_EXHAUSTED):
            call_kind = "run"
        schema_keys = [wire.schema_key] if request.schema else []
        if status in (400, 422) and call_kind == "row" and kind is not ApiErrorKind.MAX_TOKENS_TOO_LARGE:
            self._omit_fields(body, [name for name in _OPTIONAL_FIELDS if re.search(rf"(?i)\b{name}\b", message)])
            if self._is_chat_model and _UNSUPPORTED.search(message):
                # Only the plan's own name is replaced, so that the limit is never dropped.
                self._omit_fields(
                    body, [name for name in TOKEN_LIMIT_ALIASES if name in self._base_body and name in message]
                )
            # Servers reject structured output with many different messages, and a verdict is validated without it.
            self._omit_fields(body, schema_keys)
        elif status in (404, 415, 500, 501) and _SCHEMA_ERROR.search(text):
            self._omit_fields(body, schema_keys)
        summary = "an unreadable reply" if status == 200 else f"HTTP {status}"
        description = f"{self.model} gave {summary}: {message.rstrip('.') or 'no message'}."
        if call_kind == "run":
            description += f" Check {self._wire.prefix}_API_KEY, {self._wire.prefix}_BASE_URL and the model's name."
        raise CallError(call_kind, description, parse_retry_after(response.headers))

    def _omit_fields(self, body: dict[str, object], names: list[str]) -> None:
        """Raise `SettingRejectedError` if `body` has any of `names` that the server has never accepted."""
        if rejected := set(names) & body.keys() - self._accepted_fields:
            self.rejected_fields |= rejected
            raise SettingRejectedError

    def _mask_key(self, text: str) -> str:
        # A placeholder such as `x` or `none` is not a secret, and masking it would garble the message.
        return mask_passwords(text.replace(self._key, "***") if len(self._key) > 5 else text)


def parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return Retry-After in seconds. The header is a number or a date (RFC 9110, section 10.2.3)."""
    value = headers.get("Retry-After", "")
    with suppress(ValueError):
        return max(0.0, float(value))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return None


def _parse_json(data: bytearray) -> Any:
    try:
        return from_json(data)
    except ValueError:  # a reply that was truncated inside a character
        repaired = json.dumps(json.loads(data.decode(errors="replace")), ensure_ascii=False)
        return from_json(repaired.encode(errors="replace"))


def _extract_message(text: str) -> str:
    with suppress(ValueError, LookupError, TypeError):
        text = str(from_json(text)["error"]["message"])
    return " ".join(text.split())[:300]
