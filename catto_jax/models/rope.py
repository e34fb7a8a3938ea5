"""What a config's RoPE settings mean: how fast each feature turns, and what YaRN adds to that."""

import math
from typing import Any

import numpy as np
from jaxtyping import Float

Rope = dict[str, Any]  # transformers' `rope_parameters` for one kind of layer.

UNSCALED = ("default", "proportional")
ROPE_TYPES = (*UNSCALED, "linear", "llama3", "yarn")
NONE: Rope = {"rope_type": "proportional", "rope_theta": 1, "partial_rotary_factor": 0}


def frequencies(rope: Rope, head_size: int) -> Float[np.ndarray, " half_head"]:
    """Radians per position for each pair of a head's features."""
    plain = float(rope["rope_theta"]) ** -(np.arange(0, head_size, 2) / head_size)
    if rope["rope_type"] == "default":
        return plain
    slowed = plain / rope.get("factor", 1)
    if rope["rope_type"] == "proportional":  # Only the fastest features turn.
        turning = rope.get("partial_rotary_factor", 1) * head_size // 2
        return np.where(np.arange(len(plain)) < turning, slowed, 0)
    if rope["rope_type"] == "linear":
        return slowed
    # Llama 3 and YaRN slow the features that turn few times in the original context, keep those
    # that turn many times, and blend between.
    if rope["rope_type"] == "yarn":
        kept = _kept_by_yarn(rope, head_size)
    else:
        turns = plain * rope["original_max_position_embeddings"] / (2 * math.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return kept * plain + (1 - kept) * slowed


def score_scale(rope: Rope) -> float:
    """YaRN (Peng et al., 2023) lengthens queries and keys alike, which scales their products."""
    if rope["rope_type"] != "yarn":
        return 1.0
    if rope.get("attention_factor") is not None:
        return rope["attention_factor"] ** 2
    growth = 0.1 * math.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return ((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])) ** 2
    return (1 + growth) ** 2


def context_length(rope: Rope, stated: int) -> int:
    """Qwen's users turn YaRN on for a longer context, and leave the stated one as it was."""
    if rope["rope_type"] != "yarn":
        return stated
    return max(stated, int(rope["factor"] * rope["original_max_position_embeddings"]))


def _kept_by_yarn(rope: Rope, head_size: int) -> Float[np.ndarray, " half_head"]:
    def pair_that_turns(times: float) -> float:
        positions_a_radian = rope["original_max_position_embeddings"] / (2 * math.pi * times)
        return head_size / 2 * math.log(positions_a_radian, rope["rope_theta"])

    first = pair_that_turns(rope.get("beta_fast") or 32)
    last = pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return 1 - np.clip((np.arange(head_size // 2) - first) / (last - first or 0.001), 0, 1)
