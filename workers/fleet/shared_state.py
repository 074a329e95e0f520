"""A run's `SharedState` on a fleet: one Redis hash for each round."""

from collections.abc import Callable
from typing import Any

from redis import RedisError

# The hash is not removed with the run, since a slot may still be using it.
_EXPIRY_SECONDS = 86_400
_RESERVE_SCRIPT = """
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local start = math.max(now, tonumber(redis.call('HGET', KEYS[1], ARGV[1]) or 0))
redis.call('HSET', KEYS[1], ARGV[1], string.format('%.6f', start + ARGV[2]))
return tostring(start - now)
"""


class RedisState:
    def __init__(self, client: Any, run: str, round: str, call_with_retry: Callable[..., Any]) -> None:
        self._client, self._key, self._call_with_retry = client, f"ef:limits:{run}:{round}", call_with_retry

    def _execute_once(self, *command: object) -> Any:
        pipeline = self._client.pipeline(transaction=False)
        pipeline.execute_command(*command)
        return pipeline.expire(self._key, _EXPIRY_SECONDS).execute()[0]

    def _execute(self, *command: object) -> Any:
        return self._call_with_retry(self._execute_once, *command)

    def get_values(self) -> dict[str, str]:
        return dict(self._execute("HGETALL", self._key))

    def set_default(self, name: str, value: str) -> None:
        self._execute("HSETNX", self._key, name, value)

    def increment(self, name: str, amount: float) -> float:
        return float(self._execute("HINCRBYFLOAT", self._key, name, amount))

    def try_increment(self, name: str, amount: float) -> bool:
        try:
            self._execute_once("HINCRBYFLOAT", self._key, name, amount)
        except RedisError:
            return False
        return True

    def reserve_interval(self, name: str, seconds: float) -> float:
        return float(self._execute("EVAL", _RESERVE_SCRIPT, 1, self._key, name, seconds))
