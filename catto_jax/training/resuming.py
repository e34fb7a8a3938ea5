"""Whether a command may go on with the run that a folder holds."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from catto_jax.options import TrainOptions, flag_fields
from catto_jax.runtime.errors import Changed
from catto_jax.training.folder import FORMER_DEFAULTS, Record, RunFolder
from catto_jax.training.stages import Schedule

# By fingerprint: what it is of, and the flags that name that. A resume compares the content.
CONTENTS = {
    "model": ("the starting model", ("model",)),
    "reference": ("the reference model", ("reference_model",)),
    "tokens": (
        "the training data, as tokens",
        (
            *("train_data", "max_length", "tokenizer", "columns", "choices"),
            *("question_template", "answer_by", "as_chat"),
        ),
    ),
    "terms": ("the file of terms", ("terms",)),
}


def with_defaults(options: TrainOptions, values: Mapping[str, Any]) -> TrainOptions:
    """The settings that the command leaves open take those values, such as a begun run's."""
    unset = TrainOptions().flags()
    left = (name for name in FORMER_DEFAULTS if getattr(options, name) == unset[name])
    return dataclasses.replace(options, **{name: values[name] for name in left})


def check_flags(folder: RunFolder, old: TrainOptions, new: TrainOptions) -> None:
    """The part of `check_resume` that needs neither tokens nor weights."""
    free = {field.name for field in flag_fields(old) if field.metadata["may_change"]}
    both = [name for name in old.flags() if name in new.flags() and name not in free]
    _refuse(folder, (_change(old, new, name) for name in both))


def check_resume(folder: RunFolder, old: Record, new: Record, schedule: Schedule) -> None:
    """Refuses unless the updates already made are those that the new command would make."""
    check_flags(folder, old.options, new.options)
    done = folder.saved_step
    differences = [*changed_contents(old, new), *_of_optimizer(old, new, done)]
    _refuse(folder, differences or _of_schedule(folder, old, new, schedule))


def changed_contents(old: Record, new: Record) -> Iterator[str]:
    """How the models, the training data and the user's terms differ."""
    for key, (what, names) in CONTENTS.items():
        before, after = old.fingerprints.get(key), new.fingerprints[key]
        if before and after and before != after:
            changes = "; ".join(filter(None, (_change(old.options, new.options, n) for n in names)))
            yield f"{what} ({changes or f'the content behind --{names[0]} changed'})"
    for name in sorted({*old.terms, *new.terms}):
        if name not in old.terms or name not in new.terms:
            yield f"the term {name!r} is {'new' if name in new.terms else 'gone'}"
        elif not _is_same_term(old, new, name):
            yield f"the term {name!r} computes something else"


def _is_same_term(old: Record, new: Record, name: str) -> bool:
    """Its program shows every change, but only beside one that was traced in the same way."""
    then, now = old.programs.get(name), new.programs[name]
    if then and then["tracer"] == now["tracer"]:
        return then == now
    same_values = np.allclose(old.terms[name], new.terms[name], rtol=1e-4, atol=1e-6)
    return same_values and (not then or then["settings"] == now["settings"])


def _of_optimizer(old: Record, new: Record, done: int) -> Iterator[str]:
    before, after = old.optimizer, new.optimizer
    if before and after:
        made = min(sum(step <= max(done, 1) for step in each["at"]) for each in (before, after))
        then, now = before["updates"][:made], after["updates"][:made]
        if before["state"] != after["state"] or not np.allclose(then, now, rtol=1e-3, atol=0):
            yield "the optimizer makes other updates"
    elif before or after:
        yield f"the optimizer was {'one from Python' if before else 'the built-in AdamW'}"


def _of_schedule(folder: RunFolder, old: Record, new: Record, now: Schedule) -> Iterator[str]:
    done, then = folder.saved_step, now.with_options(old.options)

    def differs(step: int) -> bool:
        rates = not new.optimizer and then.learning_rate(step) != now.learning_rate(step)
        return rates or then.standard_weights(step) != now.standard_weights(step)

    if new.options.max_steps < done or any(map(differs, range(1, done + 1))):
        change = _change(old.options, new.options, "max_steps")
        if new.options.max_steps > old.options.max_steps:
            change += "; past its warm-up, only a run with constant schedules can be extended"
        yield f"the schedule of the {done} updates already made ({change})"
        return
    history = folder.history(done) if now.own_terms else []
    for term in now.own_terms:
        logged = [(line["step"], line.get(f"weights/{term.name}", 0.0)) for line in history]
        if not all(np.isclose(then, term.weight_at(step - 1), atol=0) for step, then in logged):
            yield f"the weight of the term {term.name!r} in the {done} updates already made"


def _refuse(folder: RunFolder, differences: Iterable[str]) -> None:
    if found := list(filter(None, differences)):
        raise Changed(folder.path, found, f"use --flagfile={folder.flags} with its original files")


def _change(old: TrainOptions, new: TrainOptions, name: str) -> str:
    before, after = old.flags()[name], new.flags()[name]
    return "" if before == after else f"--{name} was {before!r} and is now {after!r}"
