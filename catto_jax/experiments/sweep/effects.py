"""Which runs of a sweep are the same run, because what they differ in has no effect."""

import collections
import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

from catto_jax.data.records import Pair, Question
from catto_jax.data.settings import DataSettings
from catto_jax.experiments.sweep.grid import Run
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.settings import flag_fields
from catto_jax.training.job import Inputs
from catto_jax.training.programs import Program, program_of
from catto_jax.training.settings import ObjectiveSettings
from catto_jax.training.stages import Schedule
from catto_jax.training.terms import Term

# These change the speed and the rounding. A sweep may compare that, so they are never refused.
_OF_SPEED = {"mesh", "attention", "row_length", "remat", "cache_states", "precompute_ref_log_probs"}
# `_effect` holds what these lead to, in place of their values.
_DERIVED = {
    *(field.name for kind in (ObjectiveSettings, DataSettings) for field in flag_fields(kind)),
    *("beta", "learning_rate", "warmup_steps", "lr_scheduler_type"),
    *("max_steps", "num_train_epochs", "max_length", "train_data", "reference_model"),
    *("dtype", "seed", "lora_alpha", "lora_layers"),
}
_REASONS = {
    ("calibration",): "the calibration term has the weight 0, or no update of its own",
    (
        *("calibration_weight", "calibration_chosen_weight"),
        *("calibration_warmup_steps", "calibration_scheduler_type"),
    ): "no calibration term runs that it would weigh",
    (
        "calibration_rejected_weight",
        "margin_scale",
        "stop_surrogate_gradient",
    ): "only `calibration='absolute'` and expected have it, at a weight above 0",
    ("beta", "loss_type", "label_smoothing", "dpo_scheduler_type"): "no preference term runs",
    ("simpo_gamma",): "only `loss_type='simpo'` has it, at a `dpo_weight` above 0",
    ("sft_smoothing", "sft_mean"): "no SFT term runs without `sft_weight` or `rcft_steps`",
    ("rcft_weight", "rcft_rounds"): "RCFT's term needs `rcft_steps`, with updates for each round",
    ("answer_tokens_only",): "a preference term does not read it, and it needs rejected responses",
    ("reference_model",): "no term reads another reference",
    ("lora_alpha",): "there are no adapters without `lora_rank`",
    ("num_train_epochs",): "`max_steps` takes its place",
    ("lr_scheduler_type",): "the run ends before the rate would fall",
    ("seed",): "with `shuffle=False`, no LoRA and no wrong option to draw, nothing is random",
    ("choices", "question_template", "answer_by"): "it words questions, and changes no row here",
    ("as_chat", "columns", "train_data"): "each of its values gives the same rows",
    ("max_length",): "each of its values reaches the model's context",
    (
        *("save_steps", "save_total_limit", "save_model", "export_dtype"),
        *("eval_steps", "gradient_steps", "profile_steps", "peak_tflops", "report_to"),
    ): "it says only what a run keeps or logs",
}
_SHOWN = 8  # Names in one warning.


class Reading(NamedTuple):
    """What a run's model and data flags come to, once their files are read."""

    rows: int
    content: str  # A hash of the training and the held-out rows.
    has_rejected: bool
    draws_wrong_options: bool
    dtype: str
    context: int
    layers: int

    @classmethod
    def of(cls, inputs: Inputs) -> "Reading":
        records, architecture = inputs.records, inputs.models.spec.architecture
        sets = (records, *(each.content.records for each in inputs.held_out.values()))
        return cls(
            rows=len(records),
            content=files.digest(sets),
            has_rejected=any(
                not isinstance(rows[0], Pair) or rows[0].rejected is not None for rows in sets
            ),
            draws_wrong_options=isinstance(records[0], Question)
            and any(len(cast(Question, row).replies) > 2 for row in records),
            dtype=inputs.models.spec.dtype,
            context=architecture.context_length,
            layers=architecture.layers,
        )


def check_effects(runs: Sequence[Run], readings: Mapping[str, Reading]) -> list[str]:
    """Refuses a flag that has no effect anywhere in the grid. Returns a warning for each set of
    runs that are the same.

    Args:
        runs: All of the sweep's.
        readings: By the run's name.
    """
    programs: dict[Hashable, Program] = {}
    effects = {run.name: _effect(run, readings[run.name], programs) for run in runs}
    flags = {run.name: run.options.recorded() | {"output_dir": ""} for run in runs}
    swept = _differing([*flags.values()])

    def has_no_effect(flag: str) -> bool:
        """Judged by the runs that differ in nothing else."""
        groups = collections.defaultdict(list)
        for name, own in flags.items():
            groups[tuple(own.get(other) for other in swept if other != flag)].append(effects[name])
        compared = [set(each) for each in groups.values() if len(each) > 1]
        return bool(compared) and all(len(each) == 1 for each in compared)

    all_alike = len(set(effects.values())) == 1
    if inert := [f for f in swept if f not in _OF_SPEED and (all_alike or has_no_effect(f))]:
        faults = "; ".join(f"`{flag}` has no effect, as {_reason(flag)}" for flag in inert)
        raise UserError(
            f"`grid` would compare runs that are the same: {faults}. Take it out of the grid, or "
            "turn on what it acts on."
        )
    alike = collections.defaultdict(list)
    for name, effect in effects.items():
        alike[effect].append(name)
    return [
        _warning(names, _differing([flags[name] for name in names]))
        for names in alike.values()
        if len(names) > 1
    ]


def _differing(flags: Sequence[Mapping[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for own in flags for name in own)
    return [name for name in names if len({own.get(name) for own in flags}) > 1]


def _reason(flag: str) -> str:
    found = (reason for flags, reason in _REASONS.items() if flag in flags)
    return next(found, "each of its values gives the same updates")


def _warning(names: Sequence[str], flags: Sequence[str]) -> str:
    more = f"; and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return (
        f"These runs are the same, apart from rounding: {'; '.join(names[:_SHOWN])}{more}. "
        f"They differ only in --{', --'.join(flags)}, with no effect on their results."
    )


def _effect(run: Run, reading: Reading, programs: dict[Hashable, Program]) -> Hashable:
    """Equal for two runs only if they make the same updates and are measured on the same rows.

    `programs` keeps the terms that have been traced, for the next run.
    """
    options, setup = run.options, run.setup()
    # Rows that are left out can only shorten the run, and a shorter one shows no more effects.
    by_epochs = math.ceil(options.num_train_epochs * reading.rows / options.batch_size)
    steps = options.max_steps or max(by_epochs, options.rcft_steps)
    schedule = setup.schedule(dataclasses.replace(options, max_steps=steps))

    used, settings = [], []
    for stage in (stage for stage in schedule.stages if stage.steps):
        for term in (term for term in (*stage.terms, *schedule.own_terms) if term.is_used):
            if (key := _identity(term)) not in programs:
                programs[key] = program_of(term, stage.example_inputs)
            used.append(programs[key])
            settings.append((stage.steps, programs[key], *term.settings.items()))

    skips_tokens = options.answer_tokens_only and reading.has_rejected
    skips_tokens = skips_tokens and any(each.reads_counted for each in used)
    sees_rejected = skips_tokens or any(each.reads_rejected for each in used)
    draws = options.shuffle or options.lora_rank or (reading.draws_wrong_options and sees_rejected)
    own = [term.weight for term in schedule.own_terms]
    reference = options.reference_model or options.model
    round_length = math.ceil(options.rcft_steps / options.rcft_rounds)
    derived = {
        "terms": tuple(settings),
        "own weights": tuple(id(each) if callable(each) else each for each in own if each != 0),
        "course": tuple(_course(schedule)),
        "length": options.max_steps or options.num_train_epochs,
        "rows": reading.content,
        "eval_data": options.eval_data,
        "max_length": min(options.max_length, reading.context),
        "dtype": reading.dtype,
        "answer_tokens_only": skips_tokens,
        "reference": reference if any(each.reads_reference for each in used) else None,
        "seed": options.seed if draws else None,
        "lora_alpha": options.lora_alpha if options.lora_rank else None,
        "lora_layers": options.lora_layers or reading.layers,
        "rcft_rounds": round_length if options.rcft_weight else None,
    }
    of_own_terms = {f"{term.name}_weight" for term in schedule.own_terms}
    others = {k: v for k, v in run.deciding.items() if k not in _DERIVED | of_own_terms}
    return (*derived.items(), *others.items())


def _identity(term: Term) -> Hashable:
    """Each run makes its partial functions anew."""
    if isinstance(function := term.function, functools.partial) and not function.keywords:
        return term.name, id(function.func), *map(id, function.args)
    return term.name, id(function)


def _course(schedule: Schedule) -> Iterator[tuple[float, ...]]:
    """The rate and the weights in enough of each stage's updates to tell schedules apart."""
    before = 0
    for stage in schedule.stages:
        places = {1, 2, 3, stage.steps // 2, stage.steps - 1, stage.steps}
        for step in sorted(before + place for place in places if 0 < place <= stage.steps):
            yield schedule.learning_rate(step), *schedule.standard_weights(step).values()
        before += stage.steps
