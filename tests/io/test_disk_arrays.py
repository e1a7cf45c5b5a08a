"""Arrays in temporary files and the external sort, compared with NumPy in memory."""

import numpy as np
import pytest

from fairseq_dynfusion.io.disk_arrays import DiskArray, ExternalGroups, split_range

pytestmark = pytest.mark.usefixtures("small_blocks")


def test_sparse_updates_match_numpy(tmp_path):
    array, expected = DiskArray(tmp_path, np.int32, 1000), np.zeros(1000, np.int32)
    indices = np.array([3, 4, 70, 500, 900])
    expected[indices] = indices * 2
    array.put(indices, indices * 2)
    queries = np.array([0, 4, 4, 70, 71, 900, 999])
    assert array.take(queries).tolist() == expected[queries].tolist()
    assert array.to_numpy().tolist() == expected.tolist()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(
    "row_count, key_limit", [(0, 5), (1, 5), (900, 1), (900, 300), (900, 2**58), (900, 2**63)]
)
def test_groups_match_numpy_unique(tmp_path, row_count, key_limit, is_sorted):
    rng = np.random.default_rng(0)
    keys = rng.choice(rng.integers(key_limit, size=400), row_count)
    keys = np.sort(keys) if is_sorted else keys
    groups = ExternalGroups(tmp_path, (int, np.add), (int, np.maximum), keep_inverse=True)
    for block in [slice(0, 0), *split_range(0, row_count)]:
        groups.add(keys[block], 1, keys[block] % 7)
    distinct_keys, counts, remainders = groups.merge()
    expected_keys, expected_counts = np.unique(keys, return_counts=True)
    assert distinct_keys[:].tolist() == expected_keys.tolist()
    assert counts[:].tolist() == expected_counts.tolist()
    assert remainders[:].tolist() == (expected_keys % 7).tolist()
    assert groups.broadcast(distinct_keys.__getitem__, int)[:].tolist() == keys.tolist()
