"""The scaler and the AWS driver, on a real Redis and a moto server. Workers and the clock are simulated."""

import secrets
from types import SimpleNamespace

import boto3
import pytest

from evalfleet.producer.autoscale.aws import AutoScalingGroup
from evalfleet.producer.autoscale.driver import DriverError
from evalfleet.producer.autoscale.scaler import MAX_SILENCE_SECONDS, Scaler, ScalingPolicy
from evalfleet.workers.fleet.registry import WORKER_RETIRED
from tests.support.moto import mock_aws
from tests.support.registries import add_run, claim_job, finish_jobs, register_workers
from tests.support.servers import wait_until

IDLE_SECONDS = 300


@pytest.fixture(scope="module")
def aws_env():
    with mock_aws() as env:
        yield env


class MockGroup:
    def __init__(self, registry):
        self.registry, self.name, self.now = registry, secrets.token_hex(4), 0.0
        self.client = boto3.client("autoscaling")
        data = {"ImageId": "ami-12c6146b", "InstanceType": "m5.large"}
        boto3.client("ec2").create_launch_template(LaunchTemplateName=self.name, LaunchTemplateData=data)
        self.client.create_auto_scaling_group(
            AutoScalingGroupName=self.name,
            LaunchTemplate={"LaunchTemplateName": self.name, "Version": "1"},
            MinSize=0,
            MaxSize=4,
            AvailabilityZones=["us-east-1a"],
        )
        self.driver = AutoScalingGroup(self.name)
        self.scaler = Scaler(registry, self.driver, ScalingPolicy(0, 3, 2, IDLE_SECONDS), clock=lambda: self.now)

    @property
    def group(self):
        return self.client.describe_auto_scaling_groups(AutoScalingGroupNames=[self.name])["AutoScalingGroups"][0]

    def advance(self, seconds):
        """Advance the clock by `seconds`, run the scaler once, and return the instance ids."""
        self.now += seconds
        self.scaler.reconcile()
        return sorted(instance["InstanceId"] for instance in self.group["Instances"])

    def start_workers(self, jobs):
        self.run = add_run(self.registry, jobs)
        register_workers(self.registry, *self.advance(0))
        return self.advance(0)


@pytest.fixture
def cloud(aws_env, registry):
    return MockGroup(registry)


def test_the_group_scales_to_its_maximum_then_to_zero_without_removing_a_busy_worker(cloud):
    assert cloud.advance(0) == []
    _, busy, _ = instances = cloud.start_workers(100)
    assert all(instance["ProtectedFromScaleIn"] for instance in cloud.group["Instances"])
    assert [process["ProcessName"] for process in cloud.group["SuspendedProcesses"]] == ["AZRebalance"]
    claim_job(cloud.registry, busy, 0)
    finish_jobs(cloud.registry, range(1, 100))
    assert cloud.advance(IDLE_SECONDS - 1) == instances
    assert (cloud.advance(1), cloud.group["DesiredCapacity"]) == ([busy], 1)
    finish_jobs(cloud.registry, [0])
    assert cloud.advance(2 * IDLE_SECONDS) == [busy], "the summary job is pending"
    cloud.registry.unregister_run(cloud.run)
    assert (cloud.advance(IDLE_SECONDS), cloud.group["DesiredCapacity"]) == ([], 0)


def test_busy_workers_are_kept_above_the_target(cloud):
    instances = cloud.start_workers(6)
    for job, name in enumerate(instances):
        claim_job(cloud.registry, name, job)
    finish_jobs(cloud.registry, [3, 4, 5])
    assert cloud.advance(10 * IDLE_SECONDS) == instances


def test_a_worker_that_claims_a_job_after_the_snapshot_is_not_removed(cloud, monkeypatch):
    instances = cloud.start_workers(4)
    finish_jobs(cloud.registry, [2, 3])

    def claim_jobs(size):
        for job, name in enumerate(instances):
            claim_job(cloud.registry, name, job)

    monkeypatch.setattr(cloud.driver, "request_size", claim_jobs)
    assert cloud.advance(IDLE_SECONDS) == instances


def test_a_failed_removal_is_retried_and_the_worker_stays_retired(cloud, monkeypatch, caplog):
    def fail_removal(name):
        raise DriverError("Rate exceeded")

    (worker,) = cloud.start_workers(1)
    cloud.registry.unregister_run(cloud.run)
    with monkeypatch.context() as patch:
        patch.setattr(cloud.driver, "remove_member", fail_removal)
        assert cloud.advance(IDLE_SECONDS) == [worker]
    assert "Rate exceeded" in caplog.text
    add_run(cloud.registry, 1)
    assert claim_job(cloud.registry, worker, 0) == WORKER_RETIRED
    assert cloud.advance(10) == []
    assert len(cloud.advance(10)) == 1


def test_a_busy_worker_is_kept_after_redis_loses_its_data(cloud, broker):
    (worker,) = cloud.start_workers(1)
    claim_job(cloud.registry, worker, 0)
    broker.kill()
    assert cloud.advance(2 * IDLE_SECONDS) == [worker]
    broker.start()
    assert cloud.advance(1) == [worker]
    register_workers(cloud.registry, worker)
    assert cloud.registry.renew_lease("r", 0, f"{worker} token")
    cloud.registry.redis.zincrby("ef:r:leases", 3_600_000, 0)  # simulates continued renewal
    assert cloud.advance(2 * IDLE_SECONDS) == [worker]


def test_an_instance_whose_worker_never_starts_is_reported_and_replaced(cloud, caplog):
    add_run(cloud.registry, 1)
    (broken,) = cloud.advance(0)
    assert cloud.advance(0) == cloud.advance(MAX_SILENCE_SECONDS) == [broken]
    assert cloud.advance(1) == []
    assert f"{broken} had no worker for 20m" in caplog.text
    assert broken in cloud.registry.get_scaling_note("r")
    assert len(cloud.advance(10)) == 1


def test_a_group_that_cannot_boot_is_limited_to_one_instance_until_it_recovers(cloud):
    add_run(cloud.registry, 100)
    assert len(cloud.advance(0)) == len(cloud.advance(0)) == 3
    assert cloud.advance(MAX_SILENCE_SECONDS + 1) == []
    (probe,) = cloud.advance(10)
    assert cloud.advance(10) == [probe]
    register_workers(cloud.registry, probe)
    assert len(cloud.advance(10)) == 3


def test_an_instance_is_not_removed_while_its_worker_is_busy_under_another_name(cloud, caplog):
    add_run(cloud.registry, 1)
    (instance,) = cloud.advance(0)
    register_workers(cloud.registry, "ip-10-42-0-7-912")
    claim_job(cloud.registry, "ip-10-42-0-7-912", 0)
    assert cloud.advance(0) == cloud.advance(IDLE_SECONDS) == cloud.advance(MAX_SILENCE_SECONDS) == [instance]
    assert f"no worker has the --name {instance}" in caplog.text
    finish_jobs(cloud.registry, [0])
    assert cloud.advance(10) == []


def test_changes_to_the_groups_limits_are_applied(cloud):
    def set_limits(**sizes):
        cloud.client.update_auto_scaling_group(AutoScalingGroupName=cloud.name, **sizes)

    set_limits(MinSize=1, MaxSize=2, DesiredCapacity=1)
    assert len(cloud.start_workers(100)) == 2
    set_limits(MaxSize=3)
    register_workers(cloud.registry, *cloud.advance(10))
    assert len(cloud.advance(10)) == 3
    cloud.registry.unregister_run(cloud.run)
    (kept,) = cloud.advance(IDLE_SECONDS)
    assert cloud.advance(IDLE_SECONDS) == [kept]
    set_limits(MinSize=0)
    assert cloud.advance(IDLE_SECONDS) == []


def test_terminated_instances_that_are_still_listed_are_not_replaced(cloud, monkeypatch):
    cloud.start_workers(100)
    cloud.registry.unregister_run(cloud.run)
    listed = {"Instances": cloud.group["Instances"]}
    monkeypatch.setattr(cloud.driver, "_describe_group", lambda: cloud.group | listed)  # moto delists at once
    assert cloud.advance(IDLE_SECONDS) == cloud.advance(10) == []


def test_unfulfilled_capacity_is_withdrawn_without_terminating_instances(cloud, monkeypatch):
    (instance,) = cloud.start_workers(1)
    unfulfilled_group, requested_sizes = cloud.group | {"DesiredCapacity": 3}, []
    client = SimpleNamespace(
        describe_auto_scaling_groups=lambda **_: {"AutoScalingGroups": [unfulfilled_group]},
        set_desired_capacity=lambda **request: requested_sizes.append(request["DesiredCapacity"]),
        describe_scaling_activities=lambda **_: {"Activities": []},
    )
    monkeypatch.setattr(cloud.driver, "_client", client)  # moto always has capacity
    cloud.registry.unregister_run(cloud.run)
    assert (cloud.advance(1), requested_sizes) == ([instance], [1])


def test_the_command_scales_a_group_and_leaves_it_unchanged_on_exit(cloud, cli, broker, aws_env):
    cli.env |= aws_env | {"EVALFLEET_BROKER": broker.url}
    assert "no Auto Scaling group 'typo' in us-east-1" in cli("autoscale", "--group", "typo", code=2).err
    assert "allows 0 to 4 instances, not 5" in cli("autoscale", "--group", cloud.name, "--max", "5", code=2).err
    add_run(cloud.registry, 100)
    autoscaler = cli.start("autoscale", "--group", cloud.name)
    wait_until(lambda: cloud.group["DesiredCapacity"] == 4)
    autoscaler.terminate()
    assert (autoscaler.wait(60), len(cloud.group["Instances"])) == (0, 4)


def test_a_failed_launch_is_reported_with_its_reason_until_an_instance_starts(cloud, monkeypatch):
    """moto's launches never fail, so the replies that describe one are scripted."""
    add_run(cloud.registry, 2)
    client, empty_group = cloud.driver._client, cloud.group | {"DesiredCapacity": 1}
    failed = {"StatusCode": "Failed", "StatusMessage": "Could not launch Spot Instances. MaxSpotInstanceCountExceeded"}
    activities = [{"StatusCode": "Successful"}, failed]
    with monkeypatch.context() as patch:
        patch.setattr(client, "describe_auto_scaling_groups", lambda **_: {"AutoScalingGroups": [empty_group]})
        patch.setattr(client, "describe_scaling_activities", lambda **_: {"Activities": activities})
        cloud.advance(0)
        starting_note = cloud.registry.get_scaling_note("r")
        activities[:0] = [{"StatusCode": "InProgress"}, failed]
        cloud.advance(10)
        assert "MaxSpotInstanceCountExceeded" not in starting_note
        assert "MaxSpotInstanceCountExceeded" in cloud.registry.get_scaling_note("r")
    assert len(cloud.advance(10)) == 1
    assert cloud.registry.get_scaling_note("r") == starting_note
