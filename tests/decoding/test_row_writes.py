import numpy as np
import pytest

from pyruntime.decoding.row_writes import write_rows


@pytest.mark.parametrize("count", [0, 1, 2, 9])
def test_rows_get_their_beginnings_and_nothing_else_changes(device, count):
    random = np.random.default_rng(count)
    expected = random.integers(99, size=(9, 1500), dtype=np.int32)
    target = device.upload(expected)
    sizes = (1, 1024, 1025, 37, 1500, 128, 2, 1023, 16)
    writes = [
        (int(row), random.integers(100, 2**31, size=size, dtype=np.int32))
        for row, size in zip(random.permutation(9)[:count], sizes, strict=False)
    ]
    write_rows(device, target, writes)
    for row, values in writes:
        expected[row, : len(values)] = values
    np.testing.assert_array_equal(device.download(target)(), expected)
