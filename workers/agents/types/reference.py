"""`reference`: an alias of solution:reference."""

from evalfleet.workers.agents.types.solution import Solution

AGENT = Solution
