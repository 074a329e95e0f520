"""The driver for an EC2 Auto Scaling group. Workers are named by their instance ids."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import batched
from typing import TYPE_CHECKING

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from evalfleet.errors import UsageError
from evalfleet.producer.autoscale.driver import DriverError

if TYPE_CHECKING:
    from mypy_boto3_autoscaling.type_defs import AutoScalingGroupTypeDef

logger = logging.getLogger(__name__)
_MAX_IDS_PER_CALL = 50


class AutoScalingGroup:
    def __init__(self, name: str) -> None:
        self._name = name
        # The group can still list an instance as InService after a request to terminate it.
        self._terminated: set[str] = set()
        config = Config(connect_timeout=5, read_timeout=20, retries={"mode": "standard"})
        try:
            with self._translate_errors():
                self._client = boto3.client("autoscaling", config=config)
            self._group = self._describe_group()
        except DriverError as error:
            raise UsageError(f"{error}\nCheck --group, AWS_DEFAULT_REGION and the AWS credentials.") from None

    def check_limits(self, minimum: int, maximum: int | None) -> None:
        min_size, max_size = self._group["MinSize"], self._group["MaxSize"]
        for size in (minimum or min_size, maximum or max_size):
            if not min_size <= size <= max_size or not max_size:
                raise UsageError(f"{self._name} allows {min_size} to {max_size} instances, not {size}; edit its limits")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (BotoCoreError, ClientError) as error:
            raise DriverError(f"Auto Scaling group {self._name}: {error}") from error

    def _describe_group(self) -> AutoScalingGroupTypeDef:
        with self._translate_errors():
            groups = self._client.describe_auto_scaling_groups(AutoScalingGroupNames=[self._name])["AutoScalingGroups"]
        if not groups:
            raise DriverError(f"there is no Auto Scaling group '{self._name}' in {self._client.meta.region_name}")
        return groups[0]

    def list_members(self) -> list[str]:
        self._group = self._describe_group()
        self._terminated &= {instance["InstanceId"] for instance in self._group["Instances"]}
        return self._get_cached_members()

    def _get_cached_members(self) -> list[str]:
        states = {instance["InstanceId"]: instance["LifecycleState"] for instance in self._group["Instances"]}
        active = [name for name, state in states.items() if state.startswith(("Pending", "InService"))]
        return [name for name in active if name not in self._terminated]

    def clamp_size(self, size: int) -> int:
        return min(max(size, self._group["MinSize"]), self._group["MaxSize"])

    def request_size(self, size: int) -> None:
        self._protect_instances()
        self._suspend_rebalancing()
        desired = self.clamp_size(max(size, len(self._get_cached_members())))
        if desired != self._group["DesiredCapacity"]:
            with self._translate_errors():
                self._client.set_desired_capacity(AutoScalingGroupName=self._name, DesiredCapacity=desired)
            logger.info("set the desired capacity of %s to %d", self._name, desired)

    def get_launch_failure(self) -> str | None:
        if len(self._get_cached_members()) >= self._group["DesiredCapacity"]:
            return None
        try:
            response = self._client.describe_scaling_activities(AutoScalingGroupName=self._name, MaxRecords=20)
        except (BotoCoreError, ClientError) as error:  # scaling works without this permission
            return f"{self._name} is below its desired capacity, and its scaling activities are unreadable: {error}"
        # Activities in progress come first, then the rest from newest to oldest.
        for activity in response["Activities"]:
            if activity["StatusCode"] == "Successful":
                break
            if activity["StatusCode"] in ("Failed", "Cancelled"):
                reason = activity.get("StatusMessage") or activity.get("Description", activity["StatusCode"])
                return f"{self._name} cannot launch an instance: {reason.rstrip('.')}"
        return None

    def _suspend_rebalancing(self) -> None:
        """Suspend AZRebalance, which would launch a replacement when a removal leaves the zones uneven."""
        if all(process["ProcessName"] != "AZRebalance" for process in self._group.get("SuspendedProcesses", [])):
            with self._translate_errors():
                self._client.suspend_processes(AutoScalingGroupName=self._name, ScalingProcesses=["AZRebalance"])

    def _protect_instances(self) -> None:
        """Protect instances from scale-in, since the group cannot tell which are busy."""
        unprotected = [
            instance["InstanceId"]
            for instance in self._group["Instances"]
            if instance["LifecycleState"] == "InService" and not instance["ProtectedFromScaleIn"]
        ]
        for ids in batched(unprotected, _MAX_IDS_PER_CALL, strict=False):
            with self._translate_errors():
                self._client.set_instance_protection(
                    AutoScalingGroupName=self._name, InstanceIds=ids, ProtectedFromScaleIn=True
                )

    def remove_member(self, name: str) -> None:
        members = self.list_members()
        if name in members:
            # An instance that launched after its request was withdrawn is not part of the desired capacity.
            should_decrement = self._group["DesiredCapacity"] >= max(len(members), self._group["MinSize"] + 1)
            with self._translate_errors():
                self._client.terminate_instance_in_auto_scaling_group(
                    InstanceId=name, ShouldDecrementDesiredCapacity=should_decrement
                )
            self._terminated.add(name)
