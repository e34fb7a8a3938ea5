"""The learning rate of each update."""

import math

from catto_jax.options import TrainOptions
from catto_jax.training.step import AdamW


def learning_rate(options: TrainOptions, step: int) -> float:
    """As in transformers: with a warm-up, update 1 has the rate 0. `max_steps` must be resolved."""
    done, warmup = step - 1, options.warmup_steps
    if done < warmup:
        return options.learning_rate * done / warmup
    progress = (done - warmup) / max(1, options.max_steps - warmup)
    shares = {
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "constant": 1,
    }
    return options.learning_rate * shares[options.lr_scheduler_type]


def adamw_at(options: TrainOptions, step: int) -> AdamW:
    return AdamW(
        learning_rate=float(learning_rate(options, step)),
        beta1=options.adam_beta1,
        beta2=options.adam_beta2,
        epsilon=options.adam_epsilon,
        weight_decay=options.weight_decay,
        max_grad_norm=options.max_grad_norm or math.inf,
    )
