"""The one batch shape that a job compiles for, and batches placed on the devices."""

import math
from collections.abc import Sequence

import jax

from catto_jax.data.packing import SPREAD, Batch, Example, Shape, assign_rows, pack, shared_prefix
from catto_jax.models.sharding import shard_count, sharding_for
from catto_jax.models.spec import ModelSpec
from catto_jax.runtime.errors import UserError

# What one more pass costs beside its tokens, in slots: it reads every weight and every gradient.
PASS_COST = 64
TRIAL_GROUPS = 16


def choose_shape(
    spec: ModelSpec, groups: Sequence[Sequence[Example]], row_length: int = 0
) -> Shape:
    """The shape that wastes least when each group is packed by itself.

    Every example fits it. A row belongs to one device, or to one set of `tensor` devices.

    Args:
        spec: The model that will run the batches.
        groups: The examples of each update. The first few decide between shapes.
        row_length: The slots a row that the user asked for, or 0 to choose.
    """
    block, rows = spec.attention_block, shard_count(spec.mesh, "rows")
    spreads = spec.attention == "splash"
    longest = max(
        max(example.slots, spreads * math.ceil(example.spread / SPREAD))
        for group in groups
        for example in group
    )
    most_targets = max(example.targets for group in groups for example in group)
    if 0 < row_length < longest:
        raise UserError(
            f"`row_length={row_length}` is too short: a prompt with both its responses takes up to "
            f"{longest} slots. Raise it, lower `max_length`, or leave it out."
        )
    trials = [(group, shared_prefix(group)) for group in groups[:TRIAL_GROUPS]]

    def shape_of(slots: int, targets: int = 2**31) -> Shape:
        return Shape(rows, slots, targets, SPREAD * slots if spreads else 2**31)

    def cost(slots: int) -> float:
        counts = [len(assign_rows(group, shape_of(slots), shared)) for group, shared in trials]
        return sum(math.ceil(count / rows) for count in counts) * (slots + PASS_COST)

    shortest = _round_up(row_length or longest, block)
    slots = min(range(shortest, max(shortest, 16 * block) + 1, block), key=cost)
    slots = shortest if row_length else slots

    for group, shared in trials:
        for row in assign_rows(group, shape_of(slots), shared):
            most_targets = max(most_targets, sum(group[i].targets for i in row))
    # Later rows may hold more targets than these. A whole chunk that stays empty costs nothing.
    if (roomy := _round_up(most_targets * 5 // 4, 16)) <= spec.head_chunk:
        return shape_of(slots, roomy)
    if spec.trunk_layers:  # The last layer is most of the work, and it computes every target.
        return shape_of(slots, _round_up(most_targets, spec.head_chunk))
    return shape_of(slots, _round_up(max(most_targets, slots), spec.head_chunk))


def device_batches(spec: ModelSpec, examples: Sequence[Example], shape: Shape) -> list[Batch]:
    """Each process fills and sends only the rows of its own devices."""
    layout = sharding_for(spec.mesh, (shape.rows, shape.slots), ("rows", None))
    indices = layout.addressable_devices_indices_map((shape.rows, shape.slots)).values()
    own = {row for index in indices if index for row in range(shape.rows)[index[0]]}
    return jax.tree.map(
        lambda part: jax.make_array_from_callback(part.shape, layout, part.__getitem__),
        pack(examples, shape, own),
    )


def _round_up(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple
