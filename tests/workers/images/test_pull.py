import logging
import secrets
from compression import zstd
from concurrent.futures import ThreadPoolExecutor

import pytest

from evalfleet.errors import HarnessError
from evalfleet.images.base import RegistrySource
from evalfleet.producer.dispatch.activity import ActivityFollower
from evalfleet.settings import Limits
from evalfleet.workers.runtime.versions import release_unused_pins
from tests.support.images import compute_digest, create_layer


@pytest.fixture
def name():
    return secrets.token_hex(4)


@pytest.fixture
def push(image_registry, name):
    """Push an image whose file `version` has the given text, always under the same tag."""
    return lambda text: RegistrySource(image_registry.push_image(f"{name}:1", [create_layer({"version": text})]))


def test_a_run_keeps_its_image_when_the_tag_moves(machines, push, name):
    plan, source = machines.create_plan(), push("old")
    with machines.open_image(source, plan) as image:
        push("new")
    assert machines.read_file(source, "version", plan, "b") == "old"
    assert machines.registry.count_requests(f"{name}/manifests") == 1
    assert machines.read_file(source, "version") == "new"

    regrade = machines.create_plan(regrade_of=machines.create_plan(regrade_of=plan.run).run)
    assert machines.read_file(source, "version", regrade) == "old"
    assert machines.read_file(RegistrySource("renamed"), "version", regrade, digest=image.digest) == "old"


def test_a_resume_without_evidence_resolves_the_tag_again(machines, push):
    plan, provider, source = machines.create_plan(), machines.create_provider(), push("broken")
    with provider.open_image(source, plan, lambda: None):
        push("fixed")
    release_unused_pins(machines.store, plan.run)
    with provider.open_image(source, plan.model_copy(), lambda: None) as image:
        assert (image.layer_directories[0] / "version").read_text() == "fixed"


def test_slots_and_images_share_a_layer(machines, image_registry, name):
    shared, plan = {"shared": name}, machines.create_plan()
    layers = [create_layer(shared), create_layer({"own": name})]
    first = RegistrySource(image_registry.push_image(f"library/{name}:1", layers).rpartition("/")[2])
    with ThreadPoolExecutor(4) as executor:
        assert set(executor.map(lambda _: machines.read_file(first, "own", plan), range(4))) == {name}
    second = image_registry.push_image(f"{name}:2", [layers[1], create_layer(shared, zstd.compress), layers[1]])
    with machines.open_image(first) as one, machines.open_image(RegistrySource(second)) as other:
        assert other.layer_directories == one.layer_directories
    assert [image_registry.count_requests(compute_digest(layer)) for layer in layers] == [1, 1]


def test_a_warm_lookup_needs_neither_the_store_nor_the_registry(machines, push, name):
    plan, provider, source = machines.create_plan(), machines.create_provider(), push("1")
    with provider.open_image(source, plan, lambda: None) as cold:
        provider.store, request_count = None, machines.registry.count_requests(name)
    with provider.open_image(source, plan, lambda: None) as warm:
        assert warm == cold
    assert machines.registry.count_requests(name) == request_count


def test_the_cache_bound_evicts_only_unused_layers(machines, push):
    provider = machines.create_provider(max_cache=1)
    with provider.open_image(push("unused"), machines.create_plan(), lambda: None) as unused:
        pass
    with (
        provider.open_image(push("first"), machines.create_plan(), lambda: None) as first,
        provider.open_image(push("second"), machines.create_plan(), lambda: None) as second,
    ):
        assert [image.layer_directories[0].exists() for image in (unused, first, second)] == [False, True, True]


def test_a_layer_cannot_take_the_place_of_another(machines, image_registry, push, name):
    diff_id = compute_digest(create_layer({"version": "genuine"}, bytes))
    forged = image_registry.push_image(f"{name}:forged", [create_layer({"version": "forged"})], diff_ids=[diff_id])
    with pytest.raises(HarnessError, match="does not match"):
        machines.read_file(RegistrySource(forged), "version")
    assert machines.read_file(push("genuine"), "version") == "genuine"


def test_an_oversized_image_is_an_error_that_is_not_pulled_for_each_trial(machines, push, name):
    plan, provider = machines.create_plan(limits=Limits(max_image=50_000)), machines.create_provider()
    source = push("x" * 100_000)
    for _ in range(3):
        with pytest.raises(HarnessError, match="EVALFLEET_MAX_IMAGE"), provider.open_image(source, plan, lambda: None):
            pass
    assert machines.registry.count_requests(f"{name}/blobs") == 2  # the config and the layer


def test_progress_reaches_the_follower_of_the_run(machines, push, caplog):
    source = push("1")
    plan = machines.create_plan(tasks=[{"name": "a", "folder": "a", "image": source.reference}])
    follower = ActivityFollower(machines.store, plan)
    machines.read_file(source, "version", plan)
    with caplog.at_level(logging.INFO, "evalfleet"):
        follower.log_new_lines()
    assert caplog.messages[0].startswith(f"Pulling {source}: 0B of")
    assert caplog.messages[-1].startswith(f"Pulled {source} in")
