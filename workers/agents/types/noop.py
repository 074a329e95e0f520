"""`noop`: does nothing, and must fail every valid task."""

from evalfleet.records.evidence import AgentReport
from evalfleet.workers.agents.base import Agent, Attempt


class Noop(Agent):
    is_live = False

    def run_attempt(self, attempt: Attempt) -> AgentReport:
        return AgentReport()


AGENT = Noop
