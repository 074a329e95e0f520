"""Validation of a rows run's input files, and their storage as batches."""

import hashlib
import heapq
import os
import pickle
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby, islice, product
from math import ceil
from operator import itemgetter
from tempfile import SpooledTemporaryFile
from typing import Any

from evalfleet.compressed_sequence import CompressedSequence, iter_sorted
from evalfleet.errors import UsageError
from evalfleet.filesystem.scratch import get_scratch_root
from evalfleet.rows.batch import Batch, Row, RowTrial, put_batch
from evalfleet.rows.inputs import OutputReader, RowReader, SuppliedOutput
from evalfleet.settings import Limits, format_limit_error
from evalfleet.store import Store

_MIN_BATCH_TRIALS, _MAX_BATCH_TRIALS, _MAX_BATCH_BYTES = 8, 256, 2 << 20
_BATCHES_PER_WORKER, _TRIALS_PER_CALL_SLOT = 4, 16
_MAX_MEMORY_BYTES = 4 << 20


def compute_batch_size(trials: int, in_flight: int, workers: int | None) -> int:
    """Return a size that spreads batches over `workers` (None if local) and fills each one's share of -j."""
    max_size = max(_MAX_BATCH_TRIALS, 8 * in_flight)
    if workers is None:
        return max_size
    workers = workers or _BATCHES_PER_WORKER  # an estimate, since no worker has started
    size = max(trials / (workers * _BATCHES_PER_WORKER), min(in_flight, trials) / workers)
    # Concurrency drops at the end of a batch, so in a large run each call slot gets many trials per batch.
    saturating_size = min(trials, _TRIALS_PER_CALL_SLOT * in_flight) / workers if trials > _MAX_BATCH_TRIALS else 0
    return ceil(max(min(size, max_size), saturating_size, _MIN_BATCH_TRIALS))


@dataclass(frozen=True, kw_only=True)
class RowSelection:
    limit: int | None = None
    sample: int | None = None
    seed: int = 0


class ValidatedDataset:
    """Fully validated rows and outputs, buffered in a temporary file to bound memory."""

    def __init__(
        self, reader: RowReader, selection: RowSelection, arm_count: int, repeats: int, limits: Limits
    ) -> None:
        self._buffer = SpooledTemporaryFile(_MAX_MEMORY_BYTES, dir=str(get_scratch_root(None)))  # noqa: SIM115
        self._reader, self._selection, self._limits = reader, selection, limits
        self._outputs: CompressedSequence[tuple[int, int]] = CompressedSequence(tuple[int, int])
        """The row index and buffer offset of each output from --outputs."""
        self.arm_count, self.repeats, self.has_labels = arm_count, repeats, False
        self.output_arms: list[str | None] = []
        """The distinct values of `arm` in --outputs."""
        self._row_offsets = self._buffer_sample(selection.sample) if selection.sample else self._buffer_rows()
        self.case_count = len(self._row_offsets)
        self.trial_count = self.case_count * arm_count * repeats
        self._digest = hashlib.sha256()

    @property
    def digest(self) -> str:
        """The digest of the selected rows. It is complete after `store_batches`."""
        return self._digest.hexdigest()

    def _buffer_rows(self) -> array[int]:
        offsets = array("q")
        for row, output in islice(self._reader.iter_rows(), self._selection.limit):
            offsets.append(self._write_row(row, output))
            if len(offsets) > self._limits.max_trials:
                message = format_limit_error("the number of rows", self._limits, "max_trials")
                raise UsageError(f"{message} To run a part, give --limit or --sample.")
        return offsets

    def _buffer_sample(self, size: int) -> array[int]:
        """Keep the rows whose ids have the highest seeded hashes, so that reordering the file keeps the sample."""
        heap: list[tuple[bytes, int]] = []
        for row, output in islice(self._reader.iter_rows(), self._selection.limit):
            priority = hashlib.blake2b(f"{self._selection.seed}:{row.id}".encode(), digest_size=8).digest()
            if len(heap) < size:
                heapq.heappush(heap, (priority, self._write_row(row, output)))
            elif priority > heap[0][0]:
                heapq.heapreplace(heap, (priority, self._write_row(row, output)))
        return array("q", sorted(offset for _, offset in heap))

    def _write_row(self, row: Row, output: SuppliedOutput | None) -> int:
        fields = row.id, row.input, row.expected, row.digest, row.fields, row.is_chat, row.is_list, row.assertions
        return self._write_value((fields, output))

    def _write_value(self, value: object) -> int:
        offset = self._buffer.tell()
        self._buffer.write(pickle.dumps(value))
        return offset

    def _read_value(self, offset: int) -> Any:
        self._buffer.seek(offset)
        return pickle.load(self._buffer)

    def add_outputs(self, reader: OutputReader) -> None:
        """Replace the planned trials with one for each output. A row that an arm has no output for gets one trial."""
        row_indices = {self._read_value(offset)[0][0]: index for index, offset in enumerate(self._row_offsets)}
        counts: dict[str | None, array[int]] = {}
        self._buffer.seek(0, os.SEEK_END)
        self.trial_count = 0
        for location, row_id, output in reader.iter_outputs():
            if (index := row_indices.get(row_id)) is None:
                if self._selection.limit or self._reader.has_id(row_id):
                    continue
                raise reader.source.create_error(location, f"the inputs have no row with the id '{row_id}'")
            is_new_arm = output.arm not in counts
            self.trial_count += self.case_count if is_new_arm else counts[output.arm][index] > 0
            if self.trial_count > self._limits.max_trials:
                message = format_limit_error("the number of trials", self._limits, "max_trials")
                raise reader.source.create_error(location, message)
            if is_new_arm:
                counts[output.arm] = array("q", [0]) * self.case_count
            counts[output.arm][index] += 1
            self._outputs.append((index, self._write_value(output)))
        if not counts:
            raise UsageError(f"{reader.source.path} has no outputs")
        if None in counts and len(counts) > 1:
            raise UsageError(f"{reader.source.path}: only some outputs have an `arm`; give every output one, or none")
        self.output_arms, self.arm_count, self.repeats = list(counts), len(counts), max(map(max, counts.values()))

    def store_batches(self, store: Store, size: int) -> list[str]:
        """Store batches of at most `size` trials, and return their digests."""
        futures: list[Future[str]] = []
        with self._buffer, ThreadPoolExecutor(store.parallelism) as pool:
            for batch in self._iter_batches(size):
                futures.append(pool.submit(put_batch, store, batch))
                if len(futures) > store.parallelism:
                    futures[-1 - store.parallelism].result()
        return [future.result() for future in futures]

    def _iter_batches(self, size: int) -> Iterator[Batch]:
        batch, batch_bytes = Batch.model_construct(rows=[], trials=[]), 0
        groups = groupby(iter_sorted(tuple[int, int], self._outputs, itemgetter(0)), itemgetter(0))
        group = next(groups, None)
        for index, offset in enumerate(self._row_offsets):
            fields, own_output = self._read_value(offset)
            row, row_bytes = Row(*fields), self._buffer.tell() - offset
            self._digest.update(f"{row.id}\0{row.digest}".encode())
            has_outputs = group is not None and group[0] == index
            for trial in self._iter_trials(own_output, group[1] if group and has_outputs else ()):
                if len(batch.trials) == size or batch_bytes > _MAX_BATCH_BYTES:
                    yield batch
                    batch, batch_bytes = Batch.model_construct(rows=[], trials=[]), 0
                if not batch.rows or batch.rows[-1] is not row:
                    batch.rows.append(row)
                    batch_bytes += row_bytes
                trial.row = len(batch.rows) - 1
                batch.trials.append(trial)
                batch_bytes += len(trial.given or "")
                self.has_labels |= trial.label is not None
            group = next(groups, None) if has_outputs else group
        yield batch

    def _iter_trials(
        self, own_output: SuppliedOutput | None, supplied: Iterable[tuple[int, int]]
    ) -> Iterator[RowTrial]:
        """Yield one row's trials. Arms vary fastest, so that drift in a model's service affects all equally."""
        text, label = (own_output.text, own_output.label) if own_output else (None, None)
        if not self.output_arms:
            for repeat, arm in product(range(1, self.repeats + 1), range(self.arm_count)):
                yield RowTrial(0, repeat, text, arm, label)
            return
        counts: Counter[int] = Counter()
        for _, offset in supplied:
            output: SuppliedOutput = self._read_value(offset)
            counts[arm := self.output_arms.index(output.arm)] += 1
            yield RowTrial(0, counts[arm], output.text, arm, label if output.label is None else output.label)
        yield from (RowTrial(0, 1, None, arm) for arm in range(self.arm_count) if not counts[arm])
