import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from evalfleet.images.cache import ImageCache


@pytest.fixture
def cache(tmp_path):
    return ImageCache(tmp_path / "cache", max_bytes=250)


def acquire(cache, name, stack, created=None):
    def create(content):
        if created is not None:
            created.append(name)
        content.write_text(name)
        return 100

    return cache.acquire_entry(name, stack, create, lambda: None)


def use(cache, name, created=None):
    with ExitStack() as stack:
        return acquire(cache, name, stack, created).read_text()


def list_entries(cache):
    return sorted(path.name for path in cache.root.iterdir() if path.suffix != ".lock")


def test_concurrent_users_create_an_entry_once(cache):
    created = []
    with ThreadPoolExecutor(8) as executor:
        assert set(executor.map(lambda _: use(cache, "a", created), range(16))) == {"a"}
    assert created == ["a"]


def test_the_least_recently_used_entry_is_evicted(cache):
    for age, name in enumerate("ab"):
        use(cache, name)
        os.utime(cache.root / name, (age, age))
    use(cache, "a")
    use(cache, "c")
    assert list_entries(cache) == ["a", "c"]


def test_entries_in_use_are_never_evicted(cache):
    with ExitStack() as stack:
        paths = [acquire(cache, name, stack) for name in "abcd"]
        assert [path.read_text() for path in paths] == [*"abcd"]
        assert list_entries(cache) == [*"abcd"]
    cache.evict_entries()
    assert len(list_entries(cache)) == 2


def test_a_failed_or_killed_creation_leaves_nothing(cache):
    def create(content):
        content.mkdir()
        raise OSError("no space")

    with pytest.raises(OSError, match="no space"), ExitStack() as stack:
        cache.acquire_entry("a", stack, create, lambda: None)
    (cache.root / "killed.partial/entry").mkdir(parents=True)
    use(cache, "b")
    assert list_entries(cache) == ["b"]


def test_an_entry_that_a_cleaner_has_aged_out_is_created_again(cache):
    use(cache, "a")
    for name in ("intact", "content"):
        (cache.root / "a" / name).unlink()
    assert use(cache, "a") == "a"
