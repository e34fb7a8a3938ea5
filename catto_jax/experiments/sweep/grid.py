"""From `grid` to the settings of each run."""

import collections
import csv
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from catto_jax.experiments.sweep.settings import PLAIN, Axes, SweepSettings
from catto_jax.inference.language_model import LanguageModel
from catto_jax.inference.set_names import as_sets
from catto_jax.runtime import files, flag_files
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.flag_files import INCLUDE, as_text
from catto_jax.runtime.settings import declared, of_type
from catto_jax.training.folder import OF_A_LAUNCH
from catto_jax.training.own_terms import OwnTerms
from catto_jax.training.resuming import CONTENTS
from catto_jax.training.settings import TrainSettings

MOST_RUNS = 10_000
# Settings that name a model or data, which `train` checks by content.
NAMING = tuple(name for _, names in CONTENTS.values() for name in names)

# These decide a run's result, though a resumed run may change them.
_DECIDING = {*NAMING, "max_steps", "num_train_epochs", "match_confidence"}
_DEFAULTS = {name: each.default for name, each in declared(TrainSettings).items()}
_LONGEST_NAME = 200
_SHARED = {"output_dir", "cache_dir", *OF_A_LAUNCH}
_EXAMPLE = "Write it as 'beta=0.1,1;seed=0,1'."


class GridRun(NamedTuple):
    name: str  # Also of its folder.
    swept: dict[str, Any]  # Its value of each setting that any part of the grid names.
    settings: TrainSettings  # With the sweep's `output_dir`, and with its terms read.
    labels: Mapping[str, str]  # Of its swept values that are objects, such as rows.

    @property
    def recorded(self) -> dict[str, Any]:
        return self.settings.recorded() | OwnTerms.of(self.settings).values | dict(self.labels)

    @property
    def deciding(self) -> dict[str, str]:
        """The settings that decide its result, where they are not the defaults."""
        free = {name for name, each in declared(TrainSettings).items() if each.rules.may_change}
        own = OwnTerms.of(dataclasses.replace(self.settings, term_settings={})).values
        defaults = _DEFAULTS | {
            name: value for name, value in own.items() if not name.endswith("_weight")
        }
        return {
            name: as_text(value)
            for name, value in self.recorded.items()
            if value != defaults.get(name) and name not in free - _DECIDING
        }


def runs_of(sweep: SweepSettings) -> list[GridRun]:
    """In the grid's order. A run that several parts of the grid name comes once."""
    parts = _labelled([_read(part) if isinstance(part, str) else part for part in sweep.grid])
    if (count := sum(math.prod(map(len, axes.values())) for axes in parts)) > MOST_RUNS:
        raise UserError(f"`grid` names {count:,} runs, over the limit of {MOST_RUNS:,}. Split it.")
    read_terms = functools.cache(OwnTerms.read)  # Once, so that a later edit changes no run.
    runs = [
        _run(sweep, dict(zip(axes, point, strict=True)), read_terms)
        for axes in parts
        for point in itertools.product(*axes.values())
    ]
    swept = [*dict.fromkeys(sorted((name for axes in parts for name in axes), key=INCLUDE.__ne__))]
    # A swept flag file may replace a value that was given beside the grid. The table shows those.
    given = sweep.recorded()
    for name in (name for name in given if name in {*_DEFAULTS, *sweep.term_settings}):
        if given[name] != _DEFAULTS.get(name) and name not in {*swept, *_SHARED}:
            swept += [name] if any(run.recorded.get(name) != given[name] for run in runs) else []

    # `beta=0.1` and `seed=0` may be one run, which must not count as two seeds.
    distinct: dict[str, GridRun] = {}
    for run in runs:
        recorded = run.recorded
        shown = {name: _shown(run.swept.get(name, recorded.get(name, ""))) for name in swept}
        distinct.setdefault(files.digest(recorded), run._replace(swept=shown))
    names = collections.Counter(run.name for run in distinct.values())
    for name in (name for name in names if names[name] > 1):
        raise UserError(f"`grid` gives two different runs the name {name}. Rename a file or value.")
    return list(distinct.values())


def _read(text: str) -> Axes:
    axes: dict[str, list[tuple[str, Any]]] = {}
    for part in filter(str.strip, re.findall(r'(?:"[^"]*"|[^;])+', text)):
        name, _, listed = part.partition("=")
        name = name.strip().lstrip("-").lower()
        cells = next(csv.reader([listed.strip().replace("\n", r"\n")], skipinitialspace=True))
        if not re.fullmatch(r"[\w-]+", name) or not cells or not all(map(str.strip, cells)):
            raise UserError(f"`grid`: cannot read {part[:80]!r}. {_EXAMPLE}")
        if name in axes:
            raise UserError(f"`grid`: {name} is named twice. List it once.")
        axes[name] = [("", cell.strip()) for cell in cells]
    return Axes(axes)


def _labelled(parts: Sequence[Axes]) -> list[dict[str, list[tuple[str, Any]]]]:
    """An object that was given no name gets its number among its setting's, or a model its own."""
    if not parts or not all(part.values for part in parts):
        raise UserError(f"`grid` names no setting. {_EXAMPLE}")
    objects: dict[str, dict[int, Any]] = {}
    for name, values in (axis for part in parts for axis in part.values.items()):
        if name in _SHARED or not values:
            fault = "is the same for all runs" if values else "has no value"
            raise UserError(f"`grid`: {name} {fault}. Take it out of the grid.")
        own = (value for _, value in values if not isinstance(value, PLAIN) and value is not None)
        objects.setdefault(name, {}).update((id(value), value) for value in own)

    def label(name: str, value: Any) -> str:
        if id(value) not in (own := objects[name]):
            return ""
        models = {each.name for each in own.values() if isinstance(each, LanguageModel)}
        return value.name if len(models) == len(own) else str([*own].index(id(value)) + 1)

    return [
        {name: [(k or label(name, v), v) for k, v in own] for name, own in part.values.items()}
        for part in parts
    ]


def _run(
    sweep: SweepSettings,
    point: Mapping[str, tuple[str, Any]],
    read_terms: Callable[[str], OwnTerms],
) -> GridRun:
    """A flag file comes first, so that the other swept settings replace its values."""
    labels = {name: label for name, (label, _) in point.items() if label}
    values = {name: value for name, (_, value) in point.items()}
    try:
        file = values.pop(INCLUDE, None)
        base = {k: v for k, v in sweep.keywords(TrainSettings).items() if v != _DEFAULTS.get(k)}
        base |= _from_file(of_type(str, file, INCLUDE), sweep) if file else {}
        texts = [(name, value) for name, value in values.items() if isinstance(value, str)]
        values |= flag_files.keywords(texts, [TrainSettings])
        settings = TrainSettings.of(base | values)
        if not (settings.model and settings.train_data):
            raise UserError("`model` and `train_data` are required, here or beside the grid.")
        if isinstance(settings.terms, str):
            settings = dataclasses.replace(settings, terms=read_terms(settings.terms))
        recorded = settings.recorded() | OwnTerms.of(settings).values
    except UserError as error:
        where = " ".join(f"`{name}={label or value}`" for name, (label, value) in point.items())
        error.args = (f"In the grid's run {where[:300]}: {error}",)
        raise
    # A set is shown as it was typed, without the absolute path that a record gives it.
    recorded |= {"eval_data": values.get("eval_data") or ""}
    recorded |= {INCLUDE: Path(file or "").stem} | labels
    swept = {name: recorded.get(name, "") for name in sorted(point)}
    objects = {k: label for k, label in labels.items() if not isinstance(point[k][1], PLAIN)}
    return GridRun(_name(swept), swept, settings, objects)


def _from_file(name: str, sweep: SweepSettings) -> dict[str, Any]:
    """Its sets are added to those beside the grid, unless it clears them."""
    entries = [entry for entry in flag_files.entries(name) if entry[0] not in _SHARED]
    found = flag_files.keywords(entries, [TrainSettings])
    if "eval_data" in found and ("eval_data", "") not in entries:
        found["eval_data"] = (*sweep.eval_data, *as_sets(found["eval_data"], "eval_data"))
    return found


def _shown(value: Any) -> Any:
    return as_text(value) if isinstance(value, tuple) else value


def _name(swept: Mapping[str, Any]) -> str:
    """Such as `beta=0.1,seed=0`. Where that would not suit a folder, a hash keeps names apart."""
    plain = {
        name: re.sub(r"[^\w.+-]+", "_", as_text(value), flags=re.A)[-40:]
        for name, value in swept.items()
    }
    name = ",".join(f"{name}={text}" for name, text in plain.items())
    if len(name) <= _LONGEST_NAME and [*plain.values()] == [*map(as_text, swept.values())]:
        return name
    return f"{name[:_LONGEST_NAME]},{files.digest(swept)[:8]}"
