"""Distinguishing a permanent Redis error from an outage, by running the commands that a fleet needs."""

import re
import secrets
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode

import redis
from redis.exceptions import (
    AskError,
    ClusterCrossSlotError,
    ClusterDownError,
    NoPermissionError,
    OutOfMemoryError,
    ReadOnlyError,
)

from evalfleet.errors import UsageError
from evalfleet.retry import RetryPolicy, call_with_retry

# A password may hold any character, so it extends to the last @ that a valid address follows.
_ADDRESS = r"(?P<host>[\w.-]+|\[[\da-f:.]+\])(?P<port>:\d{1,5})?(?P<database>/\d*)?(?:\?(?P<query>\w+=.*))?"
_URL = re.compile(rf"(?P<scheme>rediss?)://(?:(?P<login>.*)@)??{_ADDRESS}", re.IGNORECASE | re.DOTALL)


def normalize_broker_url(url: str) -> str:
    """Normalize `url`. Its password may be literal or percent-encoded, before the host or in `?password=`."""
    parts = _URL.fullmatch(url.strip())
    if parts is None:  # the URL is not printed, since its password cannot be located
        raise UsageError("--broker (or EVALFLEET_BROKER): give redis://[:PASSWORD@]HOST[:PORT][/DB], or rediss://...")
    scheme, options = parts["scheme"].lower(), dict(parse_qsl(parts["query"] or ""))
    user, colon, password = (parts["login"] or "").partition(":")
    if not colon:  # as redis-cli reads it
        user, password = "", user
    user, password = options.pop("username", unquote(user)), options.pop("password", unquote(password))
    if scheme == "rediss":
        options.setdefault("ssl_cert_reqs", "required")  # Celery's default checks no certificate
    elif any(name.startswith("ssl_") for name in options):
        raise UsageError("--broker (or EVALFLEET_BROKER): ssl_ options need rediss://, not redis://")
    login = f"{quote(user, safe='')}:{quote(password, safe='')}@" if user or password else ""
    address = "".join(parts[name] or "" for name in ("host", "port", "database"))
    return f"{scheme}://{login}{address}{'?' if options else ''}{urlencode(options, safe='/')}"


_COMMANDS_BY_KEY_TYPE = {
    "string": ["SET % 1 PX 60000", "GET %", "MGET %", "EXISTS %", "EXPIRE % 60", "PEXPIRE % 60000", "PTTL %"],
    "hash": [
        *("HSET % a 1", "HSETNX % a 1", "HINCRBY % a 1", "HINCRBYFLOAT % a 1"),
        *("HGET % a", "HMGET % a", "HGETALL %", "HVALS %", "HLEN %", "HEXISTS % a", "HDEL % a"),
    ],
    "list": ["LPUSH % a", "RPUSH % b", "LLEN %", "LRANGE % 0 1", "BRPOP % 0.1", "LPOP % 1"],
    "set": ["SADD % a", "SMEMBERS %", "SISMEMBER % a", "SREM % a"],
    "zset": ["ZADD % 1 a", "ZCARD %", "ZCOUNT % 0 1", "ZSCORE % a", "ZRANGE % 0 1", "ZRANGEBYSCORE % 0 1", "ZREM % a"],
}
# Every command that the registry, the throttle, Celery and kombu send, with each key prefix that they use.
PROBE_COMMANDS = (
    "PING",
    "TIME",
    *(text.replace("%", f"{{key}}:{name}") for name, commands in _COMMANDS_BY_KEY_TYPE.items() for text in commands),
    "SCRIPT LOAD return",
    "EVALSHA 63143b6f8007b98c53ca2149822777b3566f9241 0",  # the SHA-1 of "return"
    "MULTI",
    "EXEC",
    "GET celery-taskset-meta-{key}",
    "EXISTS unacked_mutex unacked_index",
    "DEL {key}:string {key}:hash {key}:list {key}:set {key}:zset",
)
_RECONNECT_POLICY = RetryPolicy(max_attempts=2)


class BrokerUnusableError(UsageError):
    """Redis responds, but rejects a command that a fleet requires until an operator reconfigures it."""

    def __init__(self, url: str, reason: str) -> None:
        super().__init__(f"cannot use the broker {url}: {reason}")
        self.reason = reason


def describe_permanent_error(error: BaseException) -> str | None:
    """Return the cause and remedy of a permanent Redis error, or None for any other error."""
    if isinstance(error, redis.AuthenticationError):
        return f"{str(error).rstrip('.')}; check --broker or EVALFLEET_BROKER"
    if not isinstance(error, redis.ResponseError):
        return describe_permanent_error(error.__cause__) if error.__cause__ else None
    # Before Redis 7, an error inside a script has the code ERR, and the original code only in its text.
    text = str(error)
    if isinstance(error, OutOfMemoryError) or "-OOM " in text:
        return "it has reached maxmemory; raise that limit or free memory"
    if isinstance(error, ReadOnlyError) or "-READONLY " in text:
        return "it is a read-only replica; give the primary's address"
    if isinstance(error, NoPermissionError) or "ACL failure in script" in text or "user executing the script" in text:
        return f"its ACL denies a required command or key ({text}); grant `~* +@all -@dangerous`"
    if isinstance(error, ClusterDownError | AskError | ClusterCrossSlotError) or "in cluster mode" in text:
        return "it runs in cluster mode; use a single server, with cluster-enabled no"
    if text.startswith("wrong number of arguments for 'lpop'"):
        return "it is older than Redis 6.2; upgrade it"
    if text.startswith("unknown command"):
        name = text.split()[2].strip("`',").upper()
        return f"it does not have the command {name}"
    return None


def is_transient_error(error: Exception) -> bool:
    return isinstance(error, redis.RedisError) and describe_permanent_error(error) is None


def check_broker(client: redis.Redis, url: str) -> None:
    """Raise `BrokerUnusableError` for a permanent error, or `RedisError` if the server does not answer."""
    try:
        errors = call_with_retry(partial(_run_probe, client), _RECONNECT_POLICY, retry_on=redis.ConnectionError)
    except redis.RedisError as error:  # from a new connection's HELLO or SELECT
        if not describe_permanent_error(error):
            raise
        errors = [error]
    if reason := next(filter(None, map(describe_permanent_error, errors)), None):
        raise BrokerUnusableError(url, reason)


def _run_probe(client: redis.Redis) -> list[redis.RedisError]:
    """Send `PROBE_COMMANDS` in one round trip, and return the error replies."""
    key = f"ef:probe:{secrets.token_hex(6)}"
    errors: list[redis.RedisError] = []
    connection: Any = client.connection_pool.get_connection()
    try:
        connection.send_packed_command(connection.pack_commands([c.format(key=key).split() for c in PROBE_COMMANDS]))
        for _ in PROBE_COMMANDS:
            try:
                connection.read_response()
            except redis.ResponseError as error:
                errors.append(error)
    finally:
        # No unread reply may answer a later command, and after a failover the next probe resolves the host again.
        connection.disconnect()
        client.connection_pool.release(connection)
    return errors
