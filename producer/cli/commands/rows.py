from typing import Any

from evalfleet.producer.api.requests import RowsRequest
from evalfleet.producer.cli.flags import accept_flags
lazy from evalfleet.producer.api.operations import run_rows
lazy from evalfleet.producer.cli.conclusion import run_and_exit


@accept_flags(RowsRequest)
def main(**options: Any) -> None:
    """Run a prompt, a program or a search tool over rows of data, and verify each output.

    \b
    Examples:
      evalfleet rows inputs.jsonl --model openai/gpt-6-luna --prompt prompt.md \\
          --verifier-model anthropic/claude-sonnet-5-6 --baseline verdicts.jsonl
      evalfleet rows test.parquet --model openai/gpt-6-luna --prompt a.md --prompt b.md --match number --sample 200
      evalfleet rows inputs.csv --cmd '["python3", "classify.py"]' --match exact
      evalfleet rows queries.tsv --mcp http://localhost:3000/mcp --match rank --floor recall@3=0.9
      evalfleet rows inputs.jsonl --outputs outputs.jsonl --match contains
    """
    run_and_exit(run_rows, **options)
