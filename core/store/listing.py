"""An item of a store's listing."""

from typing import NamedTuple


class ObjectInfo(NamedTuple):
    key: str
    size: int
    modified: float
    """The time of the last write, in seconds since the epoch, by the store's clock."""
