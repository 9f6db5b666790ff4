"""A merge that has been called often with the same arrays gives what a first call would."""

import warnings

import numpy as np
import pytest

from pyruntime import InvalidArgument, helix_post_process
from pyruntime.memory.cuda import cupy
from pyruntime.operands import FLOAT16, FLOAT32
from pyruntime.operations.bound_merge import bindings

pytestmark = pytest.mark.gpu


def bound_arrays(value=1, tokens=3, with_out=False):
    o, stats = cupy.full((2, tokens, 32), value, FLOAT16), cupy.ones((2, tokens, 4, 2), FLOAT32)
    out = cupy.empty_like(o[0]) if with_out else None
    for _ in range(64):
        assert (helix_post_process(o, stats, out=out).get() == value).all()
    assert (id(o), id(stats), id(out)) in bindings
    return o, stats, out


@pytest.mark.parametrize("with_out", [False, True])
def test_new_contents_and_a_new_scale_are_used(with_out):
    o, stats, out = bound_arrays(with_out=with_out)
    o[1], stats[1, ..., 1] = 5, 3
    merged = helix_post_process(o, stats, 0.5, out=out)
    np.testing.assert_array_equal(merged.get(), np.full((3, 32), 2, FLOAT16), strict=True)
    assert (merged is out) == with_out
    with pytest.raises(InvalidArgument, match="scale"):
        helix_post_process(o, stats, float("nan"), out=out)


def test_each_result_has_memory_of_its_own():
    o, stats, _ = bound_arrays()
    results = [helix_post_process(o, stats, scale) for scale in range(5)]
    assert [result.get().max() for result in results] == list(range(5))


def test_a_binding_ends_with_its_arrays():
    for value in range(1, 9):  # Python gives the new arrays the ids of the dropped ones
        key = tuple(map(id, bound_arrays(value, tokens=1 + value % 2)))
        assert key not in bindings


def test_a_call_on_another_stream_runs_there(gate, side):
    o, stats, _ = bound_arrays()
    with side:
        helix_post_process(o.view(), stats)  # leaves this stream's pool a block for the result
        gate.close(side, 50)
        o.data.memset_async(0, o.nbytes)
        assert not helix_post_process(o, stats).get().any()


@pytest.mark.parametrize("argument", range(3), ids=["o", "stats", "out"])
def test_an_array_reshaped_in_place_is_checked_again(argument):
    o, stats, out = arrays = bound_arrays(with_out=True)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        arrays[argument].shape = arrays[argument].shape[::-1]
    with pytest.raises(InvalidArgument, match="expected shape"):
        helix_post_process(o, stats, out=out)
