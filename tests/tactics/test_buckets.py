from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune_model.tactics.buckets import token_buckets
from autotune_model.tactics.errors import InputError


@given(st.integers(1, 2**20))
def test_buckets_span_the_tokens_and_never_more_than_double(max_tokens):
    buckets = token_buckets(max_tokens)
    assert (buckets[0], buckets[-1]) == (1, max_tokens)
    assert all(below < above <= 2 * below for below, above in pairwise(buckets))


def test_4096_tokens_have_13_buckets():
    assert token_buckets(4096) == tuple(2**power for power in range(13))


def test_no_tokens_is_an_error():
    with pytest.raises(InputError, match="at least 1"):
        token_buckets(0)
