"""The event loop that takes the rows of each batch from their stored state to a grade."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, closing
from functools import partial

from evalfleet.errors import StoppedError, StoreError, UsageError
from evalfleet.llm.errors import CallError
from evalfleet.records.plan import Arm, Plan, Subject
from evalfleet.records.results import OutcomeCounts
from evalfleet.records.verdict import NoVerdictError, Verdict
from evalfleet.rows.batch import Row
from evalfleet.rows.journal import Output, RowGrade, Spend
from evalfleet.rows.matching.modes import match_output
from evalfleet.settings import format_limit_error
from evalfleet.store import Store
from evalfleet.workers.rows.batch import OpenBatch
from evalfleet.workers.rows.calls import CallExecutor
from evalfleet.workers.rows.throttle import Throttle
from evalfleet.workers.runtime.spool import Spool
from evalfleet.workers.runtime.workload import JobControl, get_halt_reason
lazy from evalfleet.workers.rows.model import ModelSubject, ModelVerifier
lazy from evalfleet.workers.rows.program import LocalProgram, SandboxedProgram
lazy from evalfleet.workers.rows.tool import McpTool
lazy from evalfleet.workers.runtime.machine import Machine

type _SpendCallback = Callable[[Spend], None]
type _OutputProducer = Callable[[Row, int, _SpendCallback], Awaitable[Output]]
"""Takes a row, the trial's repeat number, and a callback for the spend of calls that give no output."""

logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.1
# How long calls in flight may continue after a halt, since they may already be billed.
_GRACE_SECONDS = 1.0
_MAX_ERROR_STREAK = 50


async def _reject_row(message: str, row: Row) -> Output:
    raise CallError("row", message)


def _adapt_producer(produce_output: Callable[[Row], Awaitable[Output]]) -> _OutputProducer:
    return lambda row, repeat, on_spend: produce_output(row)


class RowsRunner:
    def __init__(
        self,
        store: Store,
        plan: Plan,
        control: JobControl,
        on_progress: Callable[[OutcomeCounts], None],
        machine: Machine | None,
    ) -> None:
        """`on_progress` receives cost as it is incurred and trials once committed. `machine` is None locally."""
        self._store, self._plan, self._control, self._on_progress, self._machine = (
            store,
            plan,
            control,
            on_progress,
            machine,
        )
        rows = plan.rows_plan
        self._throttle = control.create_throttle(plan) if control.create_throttle else Throttle(rows)
        self._executor = CallExecutor(self._throttle, rows.timeout, self._record_cost)
        self._spent = OutcomeCounts(cost=control.initial_cost)
        # More rows than call slots, so that some are ready while others wait for a commit or a retry.
        # With --max-cost there is no surplus, since every started row is billed.
        self._row_slots = asyncio.Semaphore(2 * rows.in_flight + 32 if plan.max_cost is None else rows.in_flight)
        # Bounds memory when rows are so large that each batch has only one.
        self._batch_slots = asyncio.Semaphore(rows.in_flight + 4)
        self._commit_tasks: dict[asyncio.Task[None], OpenBatch] = {}
        self._error_streak = self._running_trial_count = 0
        self._spool = machine.spool if machine else Spool(store)
        self._store_error: StoreError | None = None

    def run(self, jobs: Iterable[int]) -> str | None:
        """Run `jobs` and return the reason to halt the run, if any. Raise `StoppedError` or `StoreError`."""
        self._spool.commit_run(self._plan.run)
        asyncio.run(self._run_async(jobs))
        if self._store_error:
            raise self._store_error
        return self._get_halt_reason()

    def _halt_on_store_error(self, error: StoreError) -> None:
        self._store_error = self._store_error or error
        self._executor.halt(str(error))

    def _record_cost(self, cost: float) -> None:
        self._spent.cost += cost
        self._on_progress(OutcomeCounts(cost=cost))

    def _get_halt_reason(self) -> str | None:
        return self._executor.halt_reason or get_halt_reason(self._plan, self._spent)

    async def _run_async(self, jobs: Iterable[int]) -> None:
        plan = self._plan
        async with AsyncExitStack() as stack:
            try:
                self._producers = [
                    self._open_subject(stack, *pair) for pair in zip(plan.arms, plan.subjects, strict=True)
                ]
                self._verifier = plan.rows_plan.verifier.match or ModelVerifier(self._executor, stack, plan)
            except UsageError as error:
                self._executor.halt(f"Stopped: {error}.")
                return
            self._match_thread = stack.enter_context(ThreadPoolExecutor(1))
            await stack.enter_async_context(self._throttle.activate())
            main_task = asyncio.create_task(self._run_batches(jobs))
            try:
                await self._supervise(main_task)
            finally:
                main_task.cancel()
                await asyncio.wait([main_task])
                for batch in self._commit_tasks.values():
                    batch.close_early()
                await asyncio.gather(*self._commit_tasks)

    def _open_subject(self, stack: AsyncExitStack, arm: Arm, subject: Subject) -> _OutputProducer:
        if subject.kind == "model" and not self._plan.regrade_of:
            return ModelSubject(self._executor, stack, self._plan, subject).produce_output
        return _adapt_producer(self._open_unmetered_subject(stack, arm, subject))

    def _open_unmetered_subject(
        self, stack: AsyncExitStack, arm: Arm, subject: Subject
    ) -> Callable[[Row], Awaitable[Output]]:
        plan = self._plan
        if subject.kind == "outputs":
            return partial(_reject_row, "no output was supplied for this row")
        if run := plan.regrade_of:
            return partial(_reject_row, f"run {run} has no output for this trial; resume that run, then this one")
        if self._machine and subject.kind == "cmd":
            program = SandboxedProgram(
                self._executor, self._machine, plan.replace(options=plan.get_options(arm)), subject
            )
            return stack.enter_context(closing(program)).produce_output
        if self._machine and subject.argv:
            return partial(_reject_row, "a worker does not run programs outside its sandbox")
        if subject.kind == "cmd":
            return LocalProgram(self._executor, subject, plan.limits.max_row).produce_output
        stack.push_async_callback((tool := McpTool(self._executor, subject)).close)
        return tool.produce_output

    async def _supervise(self, main_task: asyncio.Task[None]) -> None:
        deadline = None
        while not main_task.done():
            await asyncio.wait([main_task], timeout=_POLL_SECONDS)
            self._control.check_stop()
            for task in [task for task in self._commit_tasks if task.done()]:
                del self._commit_tasks[task]
                task.result()
            if self._store_error and self._running_trial_count:
                continue  # calls in flight are billed, and the spool accepts their results
            now = time.monotonic()
            if self._executor.halt_reason and now > (deadline := deadline or now + _GRACE_SECONDS):
                return
        try:
            main_task.result()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def _run_batches(self, jobs: Iterable[int]) -> None:
        async with asyncio.TaskGroup() as trials:
            for job in jobs:
                await self._batch_slots.acquire()
                try:
                    batch = await asyncio.to_thread(OpenBatch, self._store, self._plan, job)
                    await asyncio.to_thread(batch.import_outputs)
                except StoreError as error:
                    self._halt_on_store_error(error)
                    return
                commit_loop = batch.run_commit_loop(self._on_progress, self._spool, self._halt_on_store_error)
                commit_task = asyncio.create_task(commit_loop)
                commit_task.add_done_callback(lambda _: self._batch_slots.release())
                self._commit_tasks[commit_task] = batch
                for index in batch.ungraded:
                    await self._row_slots.acquire()
                    if self._get_halt_reason():
                        return
                    trials.create_task(self._run_trial(batch, index))

    async def _run_trial(self, batch: OpenBatch, index: int) -> None:
        self._running_trial_count += 1
        spends: list[Spend] = []
        try:
            grade = await self._grade_trial(batch, index, spends.append)
            self._error_streak = 0
        except StoppedError:
            if not spends:
                return
            grade = RowGrade("error", "the run stopped before this trial had a verdict")  # stores what it cost
        except CallError as error:
            grade = RowGrade("error", str(error))
            # Rows that were already errors do not count, so that every resume makes progress.
            if error.kind in ("temporary", "throttled") and index not in batch.journal.grades:
                self._error_streak += 1
                if self._error_streak >= _MAX_ERROR_STREAK:
                    self._executor.halt(f"Stopped: {self._error_streak} consecutive errors; resume the run. {error}")
        except Exception as error:
            logger.error("internal error in evalfleet", exc_info=error)
            grade = RowGrade("error", f"{type(error).__name__}: {error}")
        finally:
            self._running_trial_count -= 1
            self._row_slots.release()
        grade.spend = sum(spends, Spend())
        batch.finish_trial(index, grade)

    async def _grade_trial(self, batch: OpenBatch, index: int, on_spend: _SpendCallback) -> RowGrade:
        trial, row, output = batch.trials[index], batch.rows[index], batch.journal.read_output(index)
        if output is None:
            output = await self._producers[trial.arm](row, trial.repeat, on_spend)
            output = await batch.commit_output(index, self._enforce_size_limit(output))
        if output.ending in ("limit", "context_overflow"):
            return RowGrade("fail", output.detail)
        if output.ending != "finished" and self._plan.subjects[trial.arm].on_exit == "fail":
            return RowGrade("fail", output.detail)
        try:
            grade = RowGrade.from_verdict(await self._verify_output(row, output.text, on_spend))
        except NoVerdictError as error:
            grade = RowGrade("error", str(error))
        if grade.status == "fail" and output.detail:
            grade.why = f"{output.detail}; {grade.why}"
        return grade

    async def _verify_output(self, row: Row, output: str, on_spend: _SpendCallback) -> Verdict:
        if not isinstance(self._verifier, str):
            return await self._verifier.verify_output(row, output, on_spend)
        match = partial(match_output, self._verifier, row, output)
        if self._verifier in ("number", "math"):  # a symbolic comparison can take seconds
            return await asyncio.get_running_loop().run_in_executor(self._match_thread, match)
        return match()

    def _enforce_size_limit(self, output: Output) -> Output:
        limits = self._plan.limits
        output.reasoning = output.reasoning[: limits.max_row]
        if output.ending == "limit" or len(output.text.encode()) > limits.max_row:
            output.text, output.ending = "", "limit"
            output.detail = output.detail or format_limit_error("its output", limits, "max_row")
        return output
