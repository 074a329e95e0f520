"""What the calls of one gateway share."""

from dataclasses import dataclass

from evalfleet.workers.gateway.conversation import Conversation
from evalfleet.workers.gateway.meter import Meter
from evalfleet.workers.gateway.outcome import Observation


@dataclass
class Services:
    meter: Meter
    observation: Observation
    conversation: Conversation | None
    keys: list[str]
    retry_timeout: float
