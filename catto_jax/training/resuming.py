"""Whether these settings may go on with the run that a folder holds."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from catto_jax.runtime.errors import Changed
from catto_jax.runtime.settings import declared
from catto_jax.training.builtin.schedule import schedule_of
from catto_jax.training.folder import (
    FORMER_DEFAULTS,
    Record,
    RunFolder,
    by_name,
    with_former_slices,
)
from catto_jax.training.recipe import Recipe
from catto_jax.training.settings import TrainSettings

# By fingerprint: what it is of, and the settings that name that. A resume compares the content.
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


def as_begun(settings: TrainSettings, old: Record) -> TrainSettings:
    """With the run's own dtype, and its own reading of a ready-made set's slices."""
    former, begun = with_former_slices(settings), old.settings.recorded()
    is_former = by_name(former).train_data == old.settings.train_data
    both = zip(former.eval_data, settings.eval_data, strict=True)
    return dataclasses.replace(
        settings,
        dtype=old.settings.dtype if settings.dtype == "auto" else settings.dtype,
        train_data=(former if is_former else settings).train_data,
        eval_data=[then if str(then) in begun["eval_data"] else now for then, now in both],
    )


def with_defaults(settings: TrainSettings, values: Mapping[str, Any]) -> TrainSettings:
    """The settings that are left open take those values, such as a begun run's."""
    own = declared(TrainSettings)
    left = (name for name in FORMER_DEFAULTS if getattr(settings, name) == own[name].default)
    return dataclasses.replace(settings, **{name: values[name] for name in left})


def check_settings(folder: RunFolder, old: TrainSettings, new: TrainSettings) -> None:
    """The part of `check_resume` that needs neither tokens nor weights."""
    free = {name for name, each in declared(TrainSettings).items() if each.rules.may_change}
    # A term's settings are compared as part of the term.
    free |= {name for name in new.term_settings if not name.endswith("_weight")}
    given = new.recorded().keys() - free
    _refuse(folder, _changes(old, new, (name for name in old.recorded() if name in given)))


def check_resume(folder: RunFolder, old: Record, new: Record, recipe: Recipe) -> None:
    """Refuses unless the updates already made are those that the new settings would make."""
    check_settings(folder, old.settings, new.settings)
    done = folder.saved_step
    differences = [*changed_contents(old, new), *_of_optimizer(old, new, done)]
    _refuse(folder, differences or _of_schedule(folder, old, new, recipe))


def changed_contents(old: Record, new: Record) -> Iterator[str]:
    """How the models, the training data and the user's terms differ."""
    for key, (what, names) in CONTENTS.items():
        before, after = old.fingerprints.get(key), new.fingerprints[key]
        if before and after and before != after:
            changes = "; ".join(_changes(old.settings, new.settings, names))
            yield f"{what} ({changes or f'the content behind `{names[0]}` changed'})"
    for name in sorted({*old.terms, *new.terms}):
        if name not in old.terms or name not in new.terms:
            yield f"the term {name!r} is {'new' if name in new.terms else 'gone'}"
        elif not _is_same_term(old, new, name):
            both = old.settings.term_settings.keys() & new.settings.term_settings
            own = (each for each in sorted(both) if each.startswith(f"{name}_"))
            changes = "; ".join(_changes(old.settings, new.settings, own))
            yield f"the term {name!r} computes something else{changes and f' ({changes})'}"


def _is_same_term(old: Record, new: Record, name: str) -> bool:
    """Its program shows every change, but only beside one that was traced in the same way."""
    then, now = old.programs.get(name), new.programs[name]
    if then and then["tracer"] == now["tracer"]:
        return then == now
    before, after = old.terms[name], new.terms[name]
    same_values = len(before) == len(after) and np.allclose(before, after, rtol=1e-4, atol=1e-6)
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


def _of_schedule(folder: RunFolder, old: Record, new: Record, recipe: Recipe) -> Iterator[str]:
    done, now, stages = folder.saved_step, recipe.schedule, recipe.settings.stages
    then = schedule_of(dataclasses.replace(old.settings, terms="", term_settings={}, stages=stages))

    def differs(step: int) -> bool:
        if then.standard_weights(step) != now.standard_weights(step):
            return True
        has_rates = not new.optimizer and not now.rate
        return has_rates and then.learning_rate(step) != now.learning_rate(step)

    if new.settings.max_steps < done or any(map(differs, range(1, done + 1))):
        change = "".join(_changes(old.settings, new.settings, ["max_steps"]))
        if new.settings.max_steps > old.settings.max_steps:
            change += "; past its warm-up, only a run with constant schedules can be extended"
        yield f"the schedule of the {done} updates already made ({change})"
        return
    history = folder.history(done)
    for line in history if not new.optimizer else ():
        if not np.isclose(line["learning_rate"], now.learning_rate(line["step"]), atol=0):
            yield f"the learning_rate of update {line['step']}"
            return
    for term in now.own_terms:
        logged = [(line["step"], line.get(f"weights/{term.name}", 0.0)) for line in history]
        if not all(np.isclose(then, term.weight_at(step - 1), atol=0) for step, then in logged):
            yield f"the weight of the term {term.name!r} in the {done} updates already made"


def _refuse(folder: RunFolder, differences: Iterable[str]) -> None:
    if found := list(differences):
        raise Changed(folder.path, found, f"use `flagfile={folder.flags}` with its original files")


def _changes(old: TrainSettings, new: TrainSettings, names: Iterable[str]) -> list[str]:
    before, after = old.recorded(), new.recorded()
    changed = (name for name in names if before[name] != after[name])
    return [f"`{name}` was {before[name]!r} and is now {after[name]!r}" for name in changed]
