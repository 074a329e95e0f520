"""The image of a trial. Each source is resolved once for a run, and every worker then uses that pin."""

import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial

from evalfleet.errors import HarnessError
from evalfleet.images.base import ImageSource, LocalImage, RegistrySource
from evalfleet.images.cache import ImageCache, open_image_cache
from evalfleet.images.records import (
    BuildFailure,
    BuildLease,
    BuiltImage,
    ImagePin,
    ResolvedImage,
    get_build_key,
    get_host_platform,
    get_image_pin_key,
    get_lease_key,
)
from evalfleet.images.reference import Reference, parse_mirrors, parse_reference
from evalfleet.images.user_namespace import get_namespace_descriptor
from evalfleet.records.base import decode_record, load_record
from evalfleet.records.plan import Plan
from evalfleet.runs.activity import ActivityWriter
from evalfleet.runs.lookup import load_progress
from evalfleet.settings import Settings
from evalfleet.store import Store, layout
from evalfleet.store.blobs import claim_blobs
from evalfleet.workers.images.layers import LayerFetcher
from evalfleet.workers.images.lease import hold_lease
lazy from evalfleet.images.registry import RegistryClient
lazy from evalfleet.workers.images.builder import BaseImage, BuildError, ImageBuild

_MAX_CACHED_RUNS = 64
_MAX_BUILD_ATTEMPTS = 2
# For this long, a slot's trials repeat a permanent error instead of the requests and downloads that caused it.
_FAILURE_RETRY_SECONDS = 60.0
# A request to the store can stall for longer than one to the broker.
_BUILD_LEASE_FACTOR = 3


@dataclass
class _RunState:
    plan: Plan
    """Compared by identity: a resume reloads the plan, and may have released the pins."""
    images: dict[ImageSource | str, ResolvedImage] = field(default_factory=dict)
    """By source and by digest."""
    failures: dict[ImageSource | str, tuple[str, float]] = field(default_factory=dict)


class ImageProvider:
    """Keep one for each process, since it caches the pins."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self.store, self.settings = store, settings
        self._runs: dict[str, _RunState] = {}

    @cached_property
    def cache(self) -> ImageCache:
        get_namespace_descriptor()  # on an unsuitable machine, this raises before anything is downloaded
        return open_image_cache(self.settings)

    @cached_property
    def mirrors(self) -> dict[str, str]:
        try:
            return parse_mirrors(self.settings.registry_mirror)
        except ValueError as error:
            raise HarnessError(f"EVALFLEET_REGISTRY_MIRROR: {error}") from None

    @contextmanager
    def open_image(
        self, source: ImageSource, plan: Plan, check_stop: Callable[[], None], *, digest: str | None = None
    ) -> Iterator[LocalImage]:
        """Yield the image of `source` in the run `plan`, protected from eviction. Failures are `HarnessError`.

        `digest` selects an image that this run, or one that it regrades, has used, whatever `source` now gives.
        Pulls and builds report their progress to the run's activity.
        """
        state, key = self._get_run_state(plan), digest or source
        message, retry_time = state.failures.get(key, ("", 0.0))
        if time.monotonic() < retry_time:
            raise HarnessError(message)
        resolver = _Resolver(self, plan, check_stop)
        with ExitStack() as stack:
            try:
                if not (image := state.images.get(key)):
                    image = resolver.find_digest(digest) if digest else resolver.resolve_source(source)
                    state.images[key] = state.images[image.digest] = image
                config = image.parse_config()
                if config.platform != get_host_platform():
                    raise HarnessError(f"the run uses {source} for {config.platform}, not {get_host_platform()}")
                directories = resolver.create_fetcher(image, str(source)).acquire_directories(stack)
            except HarnessError as error:
                if not error.temporary:
                    state.failures[key] = str(error), time.monotonic() + _FAILURE_RETRY_SECONDS
                raise
            yield LocalImage(image.digest, config.get_image_config(), directories)

    def _get_run_state(self, plan: Plan) -> _RunState:
        if plan.run not in self._runs or self._runs[plan.run].plan is not plan:
            if len(self._runs) >= _MAX_CACHED_RUNS:
                self._runs.clear()
            self._runs[plan.run] = _RunState(plan)
        return self._runs[plan.run]


class _Resolver:
    """Turns sources into pinned images, for one job."""

    def __init__(self, provider: ImageProvider, plan: Plan, check_stop: Callable[[], None]) -> None:
        self._provider, self._plan, self._check_stop = provider, plan, check_stop
        self._store, self._cache = provider.store, provider.cache
        self._activity = ActivityWriter(provider.store, plan.run)

    def create_fetcher(self, image: ResolvedImage, label: str) -> LayerFetcher:
        return LayerFetcher(
            image,
            label,
            store=self._store,
            cache=self._cache,
            mirrors=self._provider.mirrors,
            limits=self._plan.limits,
            activity=self._activity,
            check_stop=self._check_stop,
        )

    def find_digest(self, digest: str) -> ResolvedImage:
        if image := self._find_pinned(digest):
            return image
        raise HarnessError(f"neither this run nor one that it regrades has a record of the image {digest}")

    def resolve_source(self, source: ImageSource) -> ResolvedImage:
        if isinstance(source, RegistrySource):
            return self._resolve_reference(source.reference)
        build = ImageBuild(source, self._plan, self._store, self._cache, self._activity, self._check_stop)
        name = build.context_digest
        return self._find_pinned(name) or self._run_exclusively(name, partial(self._resolve_build, build))

    def _resolve_reference(self, text: str) -> ResolvedImage:
        try:
            reference = parse_reference(text)
        except ValueError as error:
            raise HarnessError(str(error)) from None
        name = str(reference)
        return self._find_pinned(name) or self._run_exclusively(name, partial(self._query_registry, reference))

    def _run_exclusively(self, name: str, resolve: Callable[[], ResolvedImage]) -> ResolvedImage:
        """Call `resolve` in one of this machine's slots. The others find its pin."""
        with self._cache.hold_lock(f"pin-{hashlib.sha256(name.encode()).hexdigest()[:32]}", self._check_stop):
            return self._load_pin(self._plan.run, name).image or resolve()

    def _query_registry(self, reference: Reference) -> ResolvedImage:
        def report_retry(message: str) -> None:
            self._activity.report_progress(f"Resolving {reference}: {message}")

        client = RegistryClient(reference, self._provider.mirrors, self._check_stop, report_retry)
        return self._commit_pin(str(reference), client.resolve_image())

    def _resolve_build(self, build: ImageBuild) -> ResolvedImage:
        bases = {name: self._resolve_reference(name) for name in build.image_names}
        inputs = [build.context_digest, get_host_platform(), *(image.digest for image in bases.values())]
        build_digest = hashlib.sha256(" ".join(inputs).encode()).hexdigest()
        if image := self._find_built(build.context_digest, build_digest):
            return image
        lease = load_record(self._store, get_lease_key(build_digest), BuildLease)
        if lease and lease.holder:
            self._activity.write_line(f"Waiting for another worker's build of {build.source}")
        lease_timeout = self._provider.settings.lease * _BUILD_LEASE_FACTOR
        with (
            hold_lease(self._store, get_lease_key(build_digest), lease_timeout, self._check_stop),
            ExitStack() as stack,
        ):
            if image := self._find_built(build.context_digest, build_digest):
                return image
            with self._limit_attempts(build.context_digest):
                build.check_builder()
                base_images = [
                    BaseImage(name, image, self.create_fetcher(image, name).acquire_archives(stack))
                    for name, image in bases.items()
                ]
                built = build.build_image(base_images)
            # Only a rebuild, or the repair of a record whose blobs are gone, finds one to replace.
            self._store.put(get_build_key(build_digest), BuiltImage(image=built).encode())
            return self._commit_pin(build.context_digest, built)

    def _find_built(self, name: str, build_digest: str) -> ResolvedImage | None:
        if image := self._load_pin(self._plan.run, name).image:
            return image
        record = None if self._plan.rebuild else load_record(self._store, get_build_key(build_digest), BuiltImage)
        if record and claim_blobs(self._store, self._plan.run, record.image.blob_digests):
            return self._commit_pin(name, record.image)
        return None

    @contextmanager
    def _limit_attempts(self, name: str) -> Iterator[None]:
        """Count failed builds over the whole fleet, so that a broken Dockerfile is not built for each trial."""
        progress = load_progress(self._store, self._plan.run)
        current_round = progress.started.isoformat() if progress else ""
        failure = self._load_pin(self._plan.run, name).failure
        count = failure.count if failure and failure.round == current_round else 0
        if failure and count >= _MAX_BUILD_ATTEMPTS:
            raise HarnessError(failure.message)
        try:
            yield
        except BuildError as error:
            count = count + 1 if error.temporary else _MAX_BUILD_ATTEMPTS
            self._update_pin(name, ImagePin(failure=BuildFailure(message=str(error), count=count, round=current_round)))
            error.temporary = count < _MAX_BUILD_ATTEMPTS
            raise

    def _find_pinned(self, name: str) -> ResolvedImage | None:
        """Return the image that this run has pinned, or else the nearest run that it regrades."""
        if image := self._load_pin(self._plan.run, name).image:
            return image
        run = self._plan.regrade_of
        while run:
            if image := self._load_pin(run, name).image:
                claim_blobs(self._store, self._plan.run, image.blob_digests)
                return self._commit_pin(name, image)
            plan = load_record(self._store, layout.get_run_key(run, layout.PLAN), Plan)
            run = plan.regrade_of if plan else None
        return None

    def _load_pin(self, run: str, name: str) -> ImagePin:
        return load_record(self._store, get_image_pin_key(run, name), ImagePin) or ImagePin()

    def _commit_pin(self, name: str, image: ResolvedImage) -> ResolvedImage:
        """Return the pinned image, which is another worker's if that one committed first."""
        self._update_pin(image.digest, ImagePin(image=image))
        return self._update_pin(name, ImagePin(image=image)).image or image

    def _update_pin(self, name: str, pin: ImagePin) -> ImagePin:
        """Store `pin` unless an image is pinned, and return the stored one."""
        key, winner = get_image_pin_key(self._plan.run, name), pin

        def choose_pin(stored: bytes | None) -> bytes | None:
            nonlocal winner
            winner = earlier if stored and (earlier := decode_record(ImagePin, stored, key)).image else pin
            return pin.encode() if winner is pin else None

        self._store.update(key, choose_pin)
        return winner
