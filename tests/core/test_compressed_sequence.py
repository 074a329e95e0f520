from operator import itemgetter
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalfleet.compressed_sequence import CompressedSequence, SequentialLookup, iter_sorted

NAMES = st.lists(st.sampled_from("abcdefg"), unique=True)


@pytest.mark.parametrize("count", [0, 1, 1024, 1025, 8192, 20_000])
def test_compressed_sequence_iterates_and_sorts_like_a_list(count):
    random = Random(count)
    items = [(random.randrange(9), f'"\n\u2028é{index}') for index in range(count)]
    sequence = CompressedSequence(tuple[int, str], items)
    assert (len(sequence), list(sequence), list(sequence)) == (count, items, items)
    assert list(iter_sorted(tuple[int, str], sequence, itemgetter(0))) == sorted(items, key=itemgetter(0))


@given(NAMES, NAMES)
def test_lookup_pops_like_a_dict(stored_keys, requested_keys):
    expected = {name: name.upper() for name in stored_keys}
    lookup = SequentialLookup(list(expected.items()))
    assert [lookup.pop(name) for name in requested_keys] == [expected.pop(name, None) for name in requested_keys]
    assert list(lookup.iter_remaining()) == list(expected.items())
