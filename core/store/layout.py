"""The keys of a store. docs/formats.md shows the tree."""

from urllib.parse import quote_plus

IDENTITY = "evalfleet-store.json"
WRITE_PROBE = "write-probe.json"
BLOBS = "blobs/"
LOCKS = "locks/"
TOMBSTONES = "deleted/"

PLAN = "run.json"
PROGRESS = "progress.json"
STOP = "stop.json"
RESULTS = "results.json"
TRIALS = "trials.jsonl"
RERUNS = "reruns.json"
ENVIRONMENT = "environment/"
CLAIMS = "claims/"
RUNNING = "running/"

EVIDENCE = "evidence.json"
GRADE = "grade.json"
ERROR = "error.json"

WORKSPACE = "workspace.tar.zst"
ROOT = "root.tar.zst"
HOME = "home.tar.zst"
CLI_LOG = "cli.log"
TRANSCRIPT = "transcript.jsonl"
STDERR = "stderr.log"
NETWORK_LOG = "network.jsonl"
MODEL_CALLS = "model_calls.jsonl"
CONVERSATION = "conversation.jsonl"
ATTEMPT_COST = "cost.json"
ENCRYPTED_SUFFIX = ".enc"
LIVE = "live/"
LIVE_FILES = (TRANSCRIPT, CONVERSATION)
"""The evidence files that a worker uploads while they grow."""


def get_blob_key(digest: str) -> str:
    return BLOBS + digest


def get_run_key(run: str, name: str) -> str:
    return f"runs/{run}/{name}"


def get_pin_key(run: str, item: str) -> str:
    return get_run_key(run, f"{ENVIRONMENT}{quote_plus(item)}.json")


def get_trial_key(run: str, trial: str, name: str) -> str:
    return f"runs/{run}/trials/{trial}/{name}"


def get_live_chunk_key(run: str, trial: str, attempt: str, name: str, offset: int) -> str:
    return get_trial_key(run, trial, f"{attempt}/{LIVE}{name}.{offset:012}")


def get_tombstone_key(run: str) -> str:
    return f"{TOMBSTONES}{run}.json"


def is_live_chunk(key: str) -> bool:
    return f"{key.split('/')[-2]}/" == LIVE
