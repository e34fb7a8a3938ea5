"""What changes from update to update: the learning rate, λ, and the stage."""

import math

from catto_jax.options import TrainOptions
from catto_jax.training.objective import Objective
from catto_jax.training.step import AdamW


def _share(kind: str, warmup: int, done: int, steps: int) -> float:
    """As in transformers: with a warm-up, the first update's share is 0."""
    if done < warmup:
        return done / warmup
    progress = (done - warmup) / max(1, steps - warmup)
    shares = {
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "constant": 1.0,
    }
    return shares[kind]


def first_stage(options: TrainOptions) -> int:
    """The updates before RCFT. `max_steps` must be resolved, here and below."""
    return options.max_steps - options.rcft_steps


def learning_rate(options: TrainOptions, step: int) -> float:
    """Each stage runs through the schedule by itself."""
    first = first_stage(options)
    done, steps = (step - 1, first) if step <= first else (step - 1 - first, options.rcft_steps)
    return options.learning_rate * _share(
        options.lr_scheduler_type, options.warmup_steps, done, steps
    )


def objective_at(options: TrainOptions, step: int) -> Objective:
    if step > first_stage(options):
        return Objective.of(options, sft=1.0, rcft=options.rcft_weight)
    weight = options.calibration_weight * _share(
        options.calibration_scheduler_type,
        options.calibration_warmup_steps,
        step - 1,
        first_stage(options),
    )
    return Objective.of(
        options,
        dpo=options.dpo_weight,
        calibration_chosen=weight * options.calibration_chosen_weight,
        calibration_rejected=weight * options.calibration_rejected_weight,
        sft=options.sft_weight,
        kl=options.kl_weight,
    )


def adamw_at(options: TrainOptions, step: int) -> AdamW:
    return AdamW(
        learning_rate=float(learning_rate(options, step)),
        beta1=options.adam_beta1,
        beta2=options.adam_beta2,
        epsilon=options.adam_epsilon,
        weight_decay=options.weight_decay,
        max_grad_norm=options.max_grad_norm or math.inf,
    )
