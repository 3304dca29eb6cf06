import pytest

from predictor import Draft
from predictor.ops.loading import load_ops
from predictor.ops.operands import CacheShape
from predictor.state.batch import Feed, flatten
from predictor.state.cache_groups import CacheGroup
from predictor.state.draft import first_chain
from predictor.state.kv_cache import KVCache

TREE = Draft([10, 11, 12, 13, 14], [-1, -1, 0, 1, 2])


def test_a_tree_knows_its_paths_and_parts():
    assert list(TREE.paths) == [(0,), (1,), (0, 2), (1, 3), (0, 2, 4)]
    assert (TREE.child(-1, 11), TREE.child(1, 13), TREE.child(0, 13)) == (1, 3, None)
    assert Draft([7, 7], [-1, -1]).child(-1, 7) == 0
    assert list(TREE.first(3).parents) == [-1, -1, 0]
    assert list(first_chain(TREE).tokens) == [10, 12, 14]
    assert (TREE.is_chain, first_chain(TREE).is_chain, len(TREE.first(0))) == (False, True, 0)


@pytest.mark.parametrize("parents", [[-1], [0, -1], [-1, 1], [-2, 0]])
def test_a_parent_must_come_earlier(parents):
    with pytest.raises(ValueError, match="parent"):
        Draft([1, 2], parents)


def test_a_node_sees_the_text_and_its_ancestors_alone():
    batch = flatten([Feed([1, 2], 0, [4], scored=0), Feed([3], 2, [0, 1], TREE, scored=6)], load_ops(1))
    assert batch.tokens == [1, 2, 3, *TREE.tokens]
    assert batch.positions == [0, 1, 2, 3, 3, 4, 4, 5]
    assert batch.scored_rows == [2, 3, 4, 5, 6, 7]
    extras = batch.plan.extras.tolist()
    for path, row in zip(TREE.paths, batch.plan.rows.tolist()[3:], strict=True):
        sequence, position, slot, prefix, start, count = row
        assert (sequence, position, slot) == (1, 2 + len(path), 3 + path[-1])
        assert [*range(prefix), *extras[start : start + count]] == [0, 1, 2, *(3 + node for node in path)]


def test_released_blocks_are_reused_before_new_ones():
    cache, first, second = KVCache([CacheGroup(load_ops(1), CacheShape(1, 1, 8, 16, "float16"), 10)]), [], []
    cache.resize(first, 33)
    cache.resize(first, 16)
    cache.resize(second, 17)
    assert (sorted(first + second), cache.free_blocks, cache.room(first)) == ([0, 1, 2], 7, 128)
