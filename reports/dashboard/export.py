"""Export of the dashboard as static files, usable from a web server, a bucket or the local disk."""

import json
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from evalfleet.errors import StoreError, UsageError
from evalfleet.filesystem.trees import remove_path
from evalfleet.reports.dashboard.comparison import PAIRED
from evalfleet.reports.dashboard.documents import DocumentSource, Summarizer
from evalfleet.reports.dashboard.page import render_page
from evalfleet.reports.dashboard.pagination import encode_document
from evalfleet.runs.lookup import list_run_ids
from evalfleet.store import Store

_DATA_PREFIX = "evalfleet-data-"
# Limits on exported comparisons. A run above `_LARGE_RUN_TRIALS` is compared only with its predecessor.
_MAX_COMPARED_RUNS = 5
_LARGE_RUN_TRIALS = 20_000
_MAX_ARM_PAIRS = 16


def export_site(store: Store, summarize: Summarizer, target: Path, on_warning: Callable[[str], None]) -> int:
    """Export all runs to `target` and return their count. A previous export is removed after this one succeeds."""
    previous_exports = [path for path in target.glob(f"{_DATA_PREFIX}*") if path.is_dir()]
    if target.is_file() or ((target / "index.html").exists() and not previous_exports):
        raise UsageError(f"{target} is a file or holds an index.html that is no export; give another directory")
    # Documents are scripts, which any website could include if their URL were predictable.
    directory = target / f"{_DATA_PREFIX}{secrets.token_hex(8)}"
    documents = DocumentSource(store, summarize, cached_run_count=_MAX_COMPARED_RUNS + 2)
    exporter = _Exporter(documents, directory, lambda message: on_warning(f"warning: not exported: {message}"))
    try:
        export_cards = list(exporter.export_cards())
        by_suite: dict[str, list[Any]] = defaultdict(list)
        # Export by suite, oldest first, so that the runs being compared are still cached.
        for card in reversed(sorted(export_cards, key=lambda card: card["name"])):  # noqa: C413
            if card["state"] == "damaged":
                on_warning(f"warning: run {card['run']} is damaged: {card['reason']}")
            exporter.export_run(card, _select_bases(card, by_suite[card["name"]]))
            if card["trials"] > _LARGE_RUN_TRIALS:
                documents.clear_run_cache()
            by_suite[card["name"]] += [card] if card["state"] != "damaged" else []
        # Each document reports a store outage as corruption. This call raises instead.
        list_run_ids(store)
    except BaseException:
        remove_path(directory)
        raise
    settings: dict[str, Any] = {"comparisons": exporter.comparisons, "runs": [card["run"] for card in export_cards]}
    (target / "index.html").write_bytes(render_page("export", store, directory=directory.name, **settings))
    for replaced in previous_exports:
        remove_path(replaced)
    return len(export_cards)


def _select_bases(card: Any, earlier_cards: Sequence[Any]) -> list[str]:
    """Return the latest earlier runs, and the latest that has the same cases, which may be older than those."""
    count = 1 if card["trials"] > _LARGE_RUN_TRIALS else _MAX_COMPARED_RUNS
    comparable = [old for old in earlier_cards if old["case_set"] == card["case_set"] and old["state"] == "finished"]
    return [old["run"] for old in (*comparable[-1:], *earlier_cards[-count:])]


class _Exporter:
    def __init__(self, documents: DocumentSource, directory: Path, warn: Callable[[str], None]) -> None:
        self._documents, self._directory, self._warn = documents, directory, cache(warn)
        self.comparisons: list[str] = []

    def _prepare_path(self, name: Sequence[str], suffix: str) -> Path:
        if any(part in ("", ".", "..") or "/" in part for part in name):
            raise UsageError(f"the store holds the name {'/'.join(name)!r}, which is not a valid file path")
        path = self._directory / ("/".join(name) + suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _write_document(self, name: Sequence[str], document: object) -> None:
        self._prepare_path(name, ".js").write_text(
            f"registerDocument({encode_document(['/'.join(name), document])})\n", "ascii"
        )

    def _export_document(self, *name: str) -> Any:
        encoded = self._documents.get(name)
        assert encoded, name
        self._write_document(name, document := json.loads(encoded))
        if "problem" in document:
            self._warn(document["problem"])
        return document

    def _export_list(self, *name: str) -> None:
        for number, document in enumerate(self._documents.iter_pages(name)):
            self._write_document([*name, str(number)], document)
        if message := document.get("damage"):
            self._warn(message)

    def export_cards(self) -> Iterator[Any]:
        runs = self._export_document("runs")
        if "problem" in runs:
            raise StoreError(runs["problem"])
        yield from runs["cards"]
        while runs["next"]:
            runs = self._export_document("runs", runs["next"])
            yield from runs["cards"]

    def export_run(self, card: Any, earlier_runs: Iterable[str]) -> None:
        run = card["run"]
        if run in ("", ".", ".."):
            return
        self._export_document("run", run, "card")
        if "problem" in (details := self._export_document("run", run)):
            return
        self._export_list("run", run, "cases")
        plan = self._documents.get_plan(run)
        self._export_list("run", run, "rows" if plan.rows else "signals")
        for index in range(len(self._export_document("run", run, "groups").get("fields", ()))):
            self._export_document("run", run, "groups", str(index))
        if details["ablations"]:
            self._export_list("run", run, "ablations")
        if plan.tasks:
            # Sorted by task, because the diffs of a task's trials share one cached base snapshot.
            trials = sorted(map(plan.get_trial, range(plan.trial_count)), key=lambda trial: trial.task.name)
            with ThreadPoolExecutor(self._documents.store.parallelism) as pool:
                list(pool.map(lambda trial: self._export_trial(run, trial.id), trials))
        for effect in details["results"]["effects"]:
            self._export_comparison(run, run, f"{effect['against']}-{effect['arm']}")
        baseline = details["results"]["gate"]["baseline"] if details["is_baseline_stored"] else None
        for base in dict.fromkeys(filter(None, [*earlier_runs, plan.regrade_of, baseline])):
            summary = self._export_comparison(base, run, PAIRED)
            if summary.get("pairs") == [] and len(summary["base"]["arms"]) * len(plan.arms) <= _MAX_ARM_PAIRS:
                for base_index, new_index in product(range(len(summary["base"]["arms"])), range(len(plan.arms))):
                    self._export_comparison(base, run, f"{base_index}-{new_index}")

    def _export_comparison(self, *name: str) -> Any:
        self.comparisons.append("/".join(name))
        self._export_list("compare", *name)
        return self._export_document("compare", *name)

    def _export_trial(self, run: str, trial: str) -> None:
        details = self._export_document("trial", run, trial)
        for part in details.get("parts", []):
            self._export_list("trial", run, trial, part)
        if details.get("files"):
            view = self._documents.load_trial(run, trial)
            for name in view.files:
                # The .txt suffix prevents web servers and browsers from rendering agent output as HTML.
                suffix = "" if name.endswith(".zst") else ".txt"
                try:
                    view.download(name, self._prepare_path(["files", run, trial, f"{trial}.{name}"], suffix))
                except (UsageError, StoreError) as error:
                    self._warn(str(error))
