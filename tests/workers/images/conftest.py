import os
from contextlib import contextmanager

import pytest

from evalfleet.images.user_namespace import remove_mapped_path
from evalfleet.records.plan import Arm, Plan, Source
from evalfleet.settings import Settings
from evalfleet.store import open_store
from evalfleet.workers.images.provider import ImageProvider
from scripts.tools import ensure_conda_bin


class Fleet:
    """Machines that share a store, and have a cache each."""

    def __init__(self, directory, registry):
        self.directory, self.registry, self.store = directory, registry, open_store(str(directory / "store"))

    def create_plan(self, **fields):
        plan = Plan(name="suite", source=Source(path="suite", digest=""), arms=[Arm(agent="noop")], **fields)
        self.store.put(f"runs/{plan.run}/run.json", plan.encode())
        return plan

    def create_provider(self, machine="a", **settings):
        scratch = self.directory / "scratch" / machine
        return ImageProvider(self.store, Settings(scratch=scratch, registry_mirror=self.registry.address, **settings))

    @contextmanager
    def open_image(self, source, plan=None, machine="a", **options):
        provider = self.create_provider(machine)
        with provider.open_image(source, plan or self.create_plan(), lambda: None, **options) as image:
            yield image

    def read_file(self, source, path, plan=None, machine="a", **options):
        with self.open_image(source, plan, machine, **options) as image:
            return (image.layer_directories[-1] / path).read_text()


@pytest.fixture
def machines(tmp_path, image_registry, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("DOCKER_CONFIG", raising=False)
    yield Fleet(tmp_path, image_registry)
    remove_mapped_path(tmp_path / "scratch")


@pytest.fixture
def buildah(monkeypatch):
    monkeypatch.setenv("PATH", str(ensure_conda_bin("buildah")), prepend=os.pathsep)
