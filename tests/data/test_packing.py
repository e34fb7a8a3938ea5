import numpy as np
import pytest

from catto_jax.data.order import Order
from catto_jax.data.packing import Example, Shape, assign_rows, pack


def example(prompt, *responses):
    return Example(np.int32(prompt), tuple(map(np.int32, responses)))


def test_a_prompt_takes_its_slots_once():
    (batch,) = pack([example([1, 2], [3, 4], [5, 6])], Shape(rows=1, slots=5, targets=5))
    assert {name: row[0].tolist() for name, row in [*batch._asdict().items()][:6]} == {
        "tokens": [1, 2, 3, 5, 0],
        "positions": [0, 1, 2, 2, 0],
        "ends": [4, 4, 3, 4, 5],
        "sources": [1, 2, 1, 3, 0],
        "targets": [3, 4, 5, 6, 0],
        "owners": [0, 0, 1, 1, -1],
    }


@pytest.mark.parametrize("seed", range(40))
def test_every_target_sees_exactly_what_precedes_it(seed):
    rng = np.random.RandomState(seed)

    def tokens():  # From so few that prefixes are often shared.
        return rng.randint(0, 2, rng.randint(1, 7)).tolist()

    texts = [[[7] * (seed % 3) + tokens(), tokens(), tokens(), tokens()] for _ in range(9)]
    examples = [example(*text) for text in texts]
    shape = Shape(rows=2, slots=max(e.slots for e in examples) + seed % 9, targets=24)

    seen = {}
    for batch in pack(examples, shape):
        for tokens_, positions, ends, *predictions in zip(*batch[:6], strict=True):
            for source, target, owner in zip(*predictions, strict=True):
                visible = [j for j in range(source + 1) if source < ends[j]]
                assert positions[visible].tolist() == list(range(len(visible)))
                seen.setdefault(owner, []).append([*tokens_[visible], target])
    seen.pop(-1, None)
    wanted = [[p + r[: n + 1] for n in range(len(r))] for p, *responses in texts for r in responses]
    assert seen == dict(enumerate(wanted))


def test_every_chip_gets_a_like_share_of_the_tokens():
    lengths = np.random.RandomState(0).randint(50, 600, 64)
    examples = [example([i] * length, [1], [2]) for i, length in enumerate(lengths)]
    for chips in (16, 64):  # Six full rows would hold them all.
        (batch,) = pack(examples, Shape(chips, 4096, 4096))
        used = batch.sources.max(axis=1) + 1
        assert used.sum() == lengths.sum() and (batch.owners[:, 0] >= 0).all()
        assert used.max() <= max(1.1 * used.mean(), lengths.max())


def test_even_rows_never_cost_a_pass():
    """In turn to the emptiest of two rows, the last of these would find no room."""
    examples = [example([i] * length, [1]) for i, length in enumerate([3, 3, 2, 2, 2])]
    assert assign_rows(examples, Shape(2, 6, 6), 0) == [[0, 1], [2, 3, 4]]


def test_a_host_fills_only_its_own_rows():
    examples = [example([i, i], [1, 2], [3]) for i in range(1, 5)]
    whole, own = (pack(examples, Shape(2, 3, 3), rows) for rows in (None, {1}))
    assert [batch.tokens[1].tolist() for batch in own] == [b.tokens[1].tolist() for b in whole]
    assert all((batch.owners[0] == -1).all() for batch in own)


def test_each_epoch_is_a_new_order_of_all_examples():
    order = Order(list(range(10)), batch_size=4, seed=0)
    stream = [item for step in range(1, 6) for item in order.batch(step)]
    assert sorted(stream[:10]) == sorted(stream[10:]) == list(range(10))
    assert stream[:10] != stream[10:]
