"""Invocation of a model as the subject or the verifier."""

import asyncio
import json
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from functools import partial

from evalfleet.llm.client import ModelClient, SettingRejectedError
from evalfleet.llm.errors import CallError
from evalfleet.llm.wire import (
    DEFAULT_MAX_TOKENS,
    DISCARDED,
    TOKEN_LIMIT_FIELDS,
    Json,
    ModelReply,
    ModelRequest,
    Sampling,
    get_wire_format,
)
from evalfleet.records.plan import Plan, Subject
from evalfleet.records.verdict import NoVerdictError, Verdict
from evalfleet.rows.batch import Row
from evalfleet.rows.journal import Output, Spend
from evalfleet.rows.reasoning import extract_answer
from evalfleet.rows.templates import SubjectTemplate, render_verifier_prompt
from evalfleet.rows.verifier import build_verifier_request, parse_verdict
from evalfleet.workers.rows.calls import CallExecutor

type SpendCallback = Callable[[Spend], None]
_MAX_VERIFIER_ATTEMPTS = 3
_CHARACTERS_PER_TOKEN = 4


class _MeteredModel:
    """Sends requests through a `CallExecutor`, and prices them."""

    def __init__(self, executor: CallExecutor, stack: AsyncExitStack, plan: Plan, model: str, settings: Json) -> None:
        self._executor, self._rates = executor, plan.rows_plan.rates.get(model)
        self.client = ModelClient(model, settings, plan.limits.max_row)
        limits = (limit for name in TOKEN_LIMIT_FIELDS if isinstance(limit := settings.get(name), int))
        self._max_tokens = next(limits, DEFAULT_MAX_TOKENS)
        stack.push_async_callback(self.client.close)

    async def send_request(self, request: ModelRequest, on_timeout: SpendCallback) -> tuple[ModelReply, float, Spend]:
        """Return the reply, its seconds and its spend. `on_timeout` receives the spend of each abandoned attempt."""
        call = partial(self._measure_request, request, on_timeout)
        while True:
            with suppress(SettingRejectedError):  # the client omits that setting from now on
                return await self._executor.execute(self.client.model, call, apply_timeout=False)

    async def _measure_request(
        self, request: ModelRequest, on_timeout: SpendCallback
    ) -> tuple[ModelReply, float, Spend]:
        start_time = time.monotonic()
        try:
            async with asyncio.timeout(self._executor.timeout):
                reply = await self.client.send_request(request)
        except TimeoutError:
            on_timeout(self._record_spend(self._estimate_spend(request)))
            raise
        return reply, round(time.monotonic() - start_time, 3), self._record_spend(self._compute_spend(reply))

    def _record_spend(self, spend: Spend) -> Spend:
        if spend.cost:
            self._executor.record_cost(spend.cost)
        return spend

    def _compute_spend(self, reply: ModelReply) -> Spend:
        if (usage := reply.usage) is None:
            is_rejected = reply.detail and reply.ending != DISCARDED
            return Spend(cost=0.0 if is_rejected else None)
        cost = sum(rate * getattr(usage, kind) for kind, rate in self._rates.items()) if self._rates else None
        return Spend(usage.total - usage.output, usage.output, cost)

    def _estimate_spend(self, request: ModelRequest) -> Spend:
        """A server may finish and bill a request that timed out, so assume that its reply reached the token limit."""
        if not self._rates:
            return Spend(cost=None, timeouts=1)
        input_tokens = len(json.dumps(request.messages, ensure_ascii=False)) / _CHARACTERS_PER_TOKEN
        return Spend(cost=input_tokens * self._rates["input"] + self._max_tokens * self._rates["output"], timeouts=1)


class ModelSubject:
    def __init__(self, executor: CallExecutor, stack: AsyncExitStack, plan: Plan, subject: Subject) -> None:
        assert subject.model
        self._model = _MeteredModel(executor, stack, plan, subject.model, subject.settings)
        self._template = SubjectTemplate(subject.prompt, plan.rows_plan.columns)
        self._is_sampled = bool(subject.settings.get("temperature"))

    async def produce_output(self, row: Row, repeat: int, on_spend: SpendCallback) -> Output:
        """`on_spend` receives the spend of each call that gives no output."""
        request = ModelRequest(self._template.build_messages(row), seed_offset=repeat - 1 if self._is_sampled else 0)
        reply, seconds, spend = await self._model.send_request(request, on_spend)
        if reply.ending == DISCARDED:
            on_spend(spend)
            raise CallError("row", f"{self._model.client.model} gave no answer: {reply.detail}")
        version = reply.model if isinstance(reply.model, str) else None
        refused = sorted(self._model.client.rejected_fields)
        return Output(reply.text, reply.ending, reply.detail, seconds, version, refused, spend, reply.reasoning)


class ModelVerifier:
    def __init__(self, executor: CallExecutor, stack: AsyncExitStack, plan: Plan) -> None:
        self._verifier, self._columns = plan.rows_plan.verifier, plan.rows_plan.columns
        assert self._verifier.model
        settings = get_wire_format(self._verifier.model).build_settings(Sampling())
        self._model = _MeteredModel(executor, stack, plan, self._verifier.model, settings)

    async def verify_output(self, row: Row, output: str, on_spend: SpendCallback) -> Verdict:
        assert self._verifier.prompt
        answer = extract_answer(output)
        system_prompt = render_verifier_prompt(self._verifier.prompt, self._columns, row, answer)
        for attempt in range(_MAX_VERIFIER_ATTEMPTS):
            request = build_verifier_request(self._verifier, system_prompt, row, answer, is_retry=attempt > 0)
            try:
                reply, _, spend = await self._model.send_request(request, on_spend)
            except CallError as error:
                if not attempt:
                    raise
                raise NoVerdictError(str(error)) from None
            on_spend(spend)
            if verdict := parse_verdict(self._verifier, reply.text, answer):
                return verdict
        excerpt = (reply.text or reply.detail)[:1000]
        ending = "" if reply.ending == "finished" else f" ({reply.ending.replace('_', ' ')})"
        raise NoVerdictError(f"the verifier's reply was unreadable {_MAX_VERIFIER_ATTEMPTS} times{ending}\n{excerpt}")
