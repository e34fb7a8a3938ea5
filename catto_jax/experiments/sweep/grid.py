"""From `grid` to the checked options of each run."""

import csv
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from catto_jax.cli.settings import ClusterSettings
from catto_jax.experiments.sweep.settings import PartialTrainSettings, SweepSettings
from catto_jax.runtime import files, flag_files
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.flag_files import as_text
from catto_jax.runtime.settings import flag_fields
from catto_jax.training.own_terms import OwnTerms
from catto_jax.training.recipe import Setup
from catto_jax.training.resuming import CONTENTS
from catto_jax.training.settings import TrainSettings
from catto_jax.training.train import keywords_of, setup_for

MOST_RUNS = 10_000
# Flags that name a model or data, which `train` checks by content.
NAMING = tuple(name for _, names in CONTENTS.values() for name in names)

_LENGTH = ("max_steps", "num_train_epochs")
_LONGEST_NAME = 200
_SHARED = {
    "output_dir",
    "cache_dir",
    *(field.name for field in dataclasses.fields(ClusterSettings)),
}


class Run(NamedTuple):
    name: str  # Of its folder.
    settings: dict[str, Any]  # Its value of each flag that any part of the grid names.
    options: TrainSettings
    own: OwnTerms  # Its file of terms is run once, so a later edit changes no run.

    @property
    def deciding(self) -> dict[str, str]:
        """The flags that decide its result, where they are not the defaults."""
        free = {field.name for field in flag_fields(TrainSettings) if field.metadata["may_change"]}
        free -= {*NAMING, *_LENGTH}
        return {k: as_text(v) for k, v in _not_the_defaults(self.options).items() if k not in free}

    def setup(self) -> Setup:
        keywords = keywords_of(self.options)
        keywords["terms"] = self.own
        return setup_for(**keywords)


def runs_of(sweep: SweepSettings) -> list[Run]:
    """In the grid's order. A run that several parts of the grid name comes once."""
    grids = list(map(_axes, sweep.grid))
    if (count := sum(math.prod(map(len, axes.values())) for axes in grids)) > MOST_RUNS:
        raise UserError(f"`grid` names {count:,} runs, over the limit of {MOST_RUNS:,}. Split it.")
    swept = list(dict.fromkeys(name for axes in grids for name in axes))
    folder, runs = files.shared_path(sweep.output_dir), dict[str, Run]()
    given, read_terms = sweep.part(PartialTrainSettings), functools.cache(OwnTerms.read)
    base = flag_files.as_arguments(given)
    points = [(p, _options(base, p, read_terms)) for axes in grids for p in _points(axes)]
    # A swept flag file may replace a value that was given beside the grid. The table shows those.
    for name, value in _not_the_defaults(given).items():
        replaced = any(each.recorded().get(name) != value for _, each in points)
        if replaced and name not in {*swept, *_SHARED}:
            swept.append(name)
    for point, options in points:
        settings = {name: options.recorded().get(name, "") for name in swept if name != "flagfile"}
        if "flagfile" in swept:
            settings = {"flagfile": Path(point.get("flagfile", "")).stem} | settings
        name = _name({flag: settings[flag] for flag in sorted(point)})
        places = {
            "output_dir": str(folder / name),
            "cache_dir": sweep.cache_dir or str(folder / "cache"),
        }
        own = read_terms(options.terms)
        run = Run(name, settings, dataclasses.replace(options, **places), own)  # type: ignore[arg-type]
        if runs.setdefault(name, run).options != run.options:
            raise UserError(f"`grid` gives two different runs the name {name}. Rename a flag file.")
    # `beta=0.1` and `seed=0` may be one run, which must not count as two seeds.
    unique = {
        dataclasses.replace(run.options, output_dir="-"): run for run in reversed(runs.values())
    }
    kept = {run.name for run in unique.values()}
    return [run for run in runs.values() if run.name in kept]


def _not_the_defaults(options: TrainSettings) -> dict[str, Any]:
    defaults = TrainSettings().recorded()
    return {
        name: value for name, value in options.recorded().items() if value != defaults.get(name)
    }


def _axes(grid: str) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for part in filter(str.strip, re.findall(r'(?:"[^"]*"|[^;])+', grid)):
        name, _, listed = part.partition("=")
        name = name.strip().lstrip("-").lower()
        cells = next(csv.reader([listed.strip().replace("\n", r"\n")], skipinitialspace=True))
        if not re.fullmatch(r"[\w-]+", name) or not cells or not all(map(str.strip, cells)):
            raise UserError(
                f"`grid`: cannot read {part[:80]!r}. Write it as 'beta=0.1,1;seed=0,1'."
            )
        if name in axes or name in _SHARED:
            why = "is named twice" if name in axes else "is the same for all runs"
            raise UserError(f"`grid`: {name} {why}. Take it out of the grid, or list it once.")
        axes[name] = [cell.strip() for cell in cells]
    if not axes:
        raise UserError("`grid` names no flag. Write it as 'beta=0.1,1;seed=0,1'.")
    return axes


def _points(axes: Mapping[str, list[str]]) -> Iterator[dict[str, str]]:
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def _options(
    base: list[str], point: Mapping[str, str], read_terms: Callable[[str], OwnTerms]
) -> TrainSettings:
    """A flag file comes first, so that the other swept flags replace its values."""
    ordered = sorted(point, key=lambda name: name != "flagfile")
    flags = [f"`{name}={point[name]}`" for name in ordered]
    try:
        cleared = ["`eval_data`"] if "eval_data" in point else []
        options = flag_files.parse(TrainSettings, [*base, *cleared, *flags])
        own = read_terms(options.terms).weighted(options.term_weights)
        return dataclasses.replace(options, term_weights=own.constant_weights)
    except UserError as error:
        raise UserError(f"In the grid's run {' '.join(flags)[:300]}: {error}") from None


def _name(settings: Mapping[str, Any]) -> str:
    """Such as `beta=0.1,seed=0`. Where that would not suit a folder, a hash keeps names apart."""
    plain = {
        flag: re.sub(r"[^\w.+-]+", "_", as_text(value), flags=re.A)[-40:]
        for flag, value in settings.items()
    }
    name = ",".join(f"{flag}={text}" for flag, text in plain.items())
    if len(name) <= _LONGEST_NAME and [*plain.values()] == [*map(as_text, settings.values())]:
        return name
    return f"{name[:_LONGEST_NAME]},{files.digest(settings)[:8]}"
