"""The two workloads as Inspect tasks. Inspect runs this file, in a directory that bench/peers.py prepared."""

import json
from pathlib import Path

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import get_model
from inspect_ai.scorer import Score, Target, mean, scorer
from inspect_ai.solver import Generate, TaskState, solver
from inspect_ai.util import sandbox

HERE = Path(__file__).resolve().parent
TASK = HERE / "suite/t0"


@task
def trials(count: int) -> Task:
    @solver
    def agent():
        async def act(state: TaskState, generate: Generate) -> TaskState:
            for argv in (["cp", "-r", f"{TASK}/repo/.", "."], ["sh", f"{HERE}/agent.sh"]):
                await sandbox().exec(argv)
            return state

        return act

    @scorer(metrics=[mean()])
    def verify():
        async def check(state: TaskState, target: Target) -> Score:
            await sandbox().write_file("expected.txt", "fixed\n")
            return Score(value=int((await sandbox().exec(["sh", f"{TASK}/verify.sh"])).success))

        return check

    return Task([Sample("fix it") for _ in range(count)], solver=agent(), scorer=verify(), sandbox="local")


@task
def rows(count: int) -> Task:
    @scorer(metrics=[mean()])
    def verifier():
        async def ask(state: TaskState, target: Target) -> Score:
            reply = await get_model().generate(f"Does {state.output.completion!r} meet {target.text!r}?")
            return Score(value=int(json.loads(reply.completion)["pass"]))

        return ask

    return Task([Sample(f"Question {n}?", target="says 42") for n in range(count)], scorer=verifier())
