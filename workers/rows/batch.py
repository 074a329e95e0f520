"""A batch in progress, whose outputs and grades are group-committed to its journal."""

import asyncio
from collections.abc import Callable

from evalfleet.errors import StoreError
from evalfleet.records.plan import Plan
from evalfleet.records.results import OutcomeCounts
from evalfleet.rows.batch import load_batch
from evalfleet.rows.details import StoredRowTrial
from evalfleet.rows.journal import Journal, JournalEntry, Output, RowGrade
from evalfleet.store import Store
from evalfleet.workers.runtime.spool import Spool

# Bounds both the work that a kill can lose and the number of segments that a fast run creates.
_COMMIT_INTERVAL_SECONDS = 0.02
_MAX_SEGMENT_BYTES = 8 << 20


class OpenBatch:
    def __init__(self, store: Store, plan: Plan, batch_index: int) -> None:
        self._store, self._plan, self._index = store, plan, batch_index
        batch = load_batch(store, plan.rows_plan.batches[batch_index])
        self.trials, self.rows = batch.trials, [batch.rows[trial.row] for trial in batch.trials]
        self.journal = Journal(store, plan.run, batch_index)
        self.ungraded = [index for index in range(len(self.trials)) if not self.journal.is_graded(index)]
        self._unfinished_count = len(self.ungraded)
        self._pending: list[JournalEntry] = []
        self._changed, self._committed = asyncio.Event(), asyncio.Event()

    def import_outputs(self) -> None:
        """Commit the outputs supplied by --outputs, or by the run that this one regrades."""
        if not self._plan.regrade_of and self._plan.rows_plan.subject.kind != "outputs":
            return
        entries, size = [], 0
        with Journal(self._store, self._plan.regrade_of or self._plan.run, self._index) as source:
            for index in self.ungraded:
                given = self.trials[index].given
                output = source.read_output(index) if given is None else Output(given)
                if output and not self.journal.has_output(index):
                    entries.append(JournalEntry(index, output))
                    size += len(output.text) + len(output.reasoning)
                if entries and (size > _MAX_SEGMENT_BYTES or index == self.ungraded[-1]):
                    self.journal.append(entries)
                    entries, size = [], 0

    async def commit_output(self, index: int, output: Output) -> Output:
        """Commit `output` and return the trial's effective output, which another worker may have committed first."""
        self._pending.append(JournalEntry(index, output))
        self._changed.set()
        await self._committed.wait()
        return self.journal.read_output(index) or output

    def finish_trial(self, index: int, grade: RowGrade) -> None:
        if previous := self.journal.grades.get(index):
            grade.spend += previous.spend
        self._pending.append(JournalEntry(index, verdict=grade))
        self._unfinished_count -= 1
        self._changed.set()

    def close_early(self) -> None:
        self._unfinished_count = 0
        self._changed.set()

    async def run_commit_loop(
        self, on_commit: Callable[[OutcomeCounts], None], spool: Spool, on_store_error: Callable[[StoreError], None]
    ) -> None:
        """Commit entries until every trial is finished. After a failed write, add them to `spool` instead.

        Do not cancel this coroutine, or paid results are lost; call `close_early`.
        """
        is_spooling = False
        with self.journal:
            while self._unfinished_count or self._pending:
                await self._changed.wait()
                self._changed.clear()
                entries, self._pending = self._pending, []
                committed, self._committed = self._committed, asyncio.Event()
                if entries and not is_spooling:
                    try:
                        on_commit(await asyncio.to_thread(self.commit_entries, entries))
                    except StoreError as error:
                        is_spooling = True
                        on_store_error(error)
                if entries and is_spooling:
                    await asyncio.to_thread(spool.add_rows, self._plan.run, self._index, entries)
                committed.set()
                if self._unfinished_count:
                    await asyncio.sleep(_COMMIT_INTERVAL_SECONDS)
            try:
                if not is_spooling:
                    await asyncio.to_thread(self.journal.compact)
            except StoreError as error:
                on_store_error(error)

    def commit_entries(self, entries: list[JournalEntry]) -> OutcomeCounts:
        """Commit `entries` and count the trials that they finish. Cost is excluded: it is reported per call."""
        self.journal.append(entries)
        counts = OutcomeCounts()
        for index in (entry.trial for entry in entries if entry.verdict):
            output, grade = self.journal.read_output(index), self.journal.grades[index]
            if outcome := StoredRowTrial(self._index, self.rows[index], 0, output, grade).to_outcome(""):
                counts.add_outcome(outcome)
        counts.cost = 0
        return counts
