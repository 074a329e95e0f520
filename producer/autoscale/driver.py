"""The interface between the autoscaler and a group of workers."""

from typing import Protocol


class DriverError(Exception):
    """A driver call failed, and may succeed if retried."""


class Driver(Protocol):
    def list_members(self) -> list[str]:
        """Return the workers' names, including those starting and excluding those being removed."""

    def clamp_size(self, size: int) -> int:
        """Clamp `size` to the group's own limits as of the last `list_members` call."""

    def request_size(self, size: int) -> None:
        """Request `size` members, without removing any."""

    def get_launch_failure(self) -> str | None:
        """Return the reason that the latest launch failed, if it did."""

    def remove_member(self, name: str) -> None:
        """Remove the member `name` without replacing it."""
