"""From `--grid` to the checked options of each run."""

import csv
import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from catto_jax.options import ClusterOptions, SweepOptions, TrainOptions, flagfile
from catto_jax.options.flagfile import as_text
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError
from catto_jax.training.folder import CONTENTS

MOST_RUNS = 10_000
# Flags that name a model or data, which `train` checks by content.
NAMING = tuple(name for _, names in CONTENTS.values() for name in names)

_LENGTH = ("max_steps", "num_train_epochs")
_LONGEST_NAME = 200
_SHARED = {"output_dir", "cache_dir", *(field.name for field in dataclasses.fields(ClusterOptions))}


class Run(NamedTuple):
    name: str  # Of its folder.
    settings: dict[str, Any]  # Its value of each flag that any part of the grid names.
    options: TrainOptions

    @property
    def deciding(self) -> dict[str, str]:
        """The flags that decide its result, where they are not the defaults."""
        return {
            field.name: as_text(value)
            for field in dataclasses.fields(self.options)
            if not field.metadata["may_change"] or field.name in (*NAMING, *_LENGTH)
            if (value := getattr(self.options, field.name)) != field.default
        }


def runs_of(sweep: SweepOptions) -> list[Run]:
    """In the grid's order. A run that several parts of the grid name comes once."""
    grids = list(map(_axes, sweep.grid))
    if (count := sum(math.prod(map(len, axes.values())) for axes in grids)) > MOST_RUNS:
        raise UserError(f"--grid names {count:,} runs, over the limit of {MOST_RUNS:,}. Split it.")
    swept = list(dict.fromkeys(name for axes in grids for name in axes))
    folder, runs = files.shared_path(sweep.output_dir), dict[str, Run]()
    base = flagfile.as_arguments(sweep, TrainOptions)
    points = [(point, _options(base, point)) for axes in grids for point in _points(axes)]
    # A swept flag file may replace a value that was given beside the grid. The table shows those.
    for field in dataclasses.fields(TrainOptions):
        given = getattr(sweep, field.name)
        if given != field.default and any(getattr(each, field.name) != given for _, each in points):
            swept += [field.name] * (field.name not in {*swept, *_SHARED})
    for point, options in points:
        settings = {name: getattr(options, name) for name in swept if name != "flagfile"}
        if "flagfile" in swept:
            settings = {"flagfile": Path(point.get("flagfile", "")).stem} | settings
        name = _name({flag: settings[flag] for flag in sorted(point)})
        places = {
            "output_dir": str(folder / name),
            "cache_dir": sweep.cache_dir or str(folder / "cache"),
        }
        run = Run(name, settings, dataclasses.replace(options, **places))  # type: ignore[arg-type]
        if runs.setdefault(name, run).options != run.options:
            raise UserError(f"--grid gives two different runs the name {name}. Rename a flag file.")
    # `beta=0.1` and `seed=0` may be one run, which must not count as two seeds.
    unique = {
        dataclasses.replace(run.options, output_dir="-"): run for run in reversed(runs.values())
    }
    kept = {run.name for run in unique.values()}
    return [run for run in runs.values() if run.name in kept]


def _axes(grid: str) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for part in filter(str.strip, re.findall(r'(?:"[^"]*"|[^;])+', grid)):
        name, _, listed = part.partition("=")
        name = name.strip().lstrip("-").lower()
        cells = next(csv.reader([listed.strip().replace("\n", r"\n")], skipinitialspace=True))
        if not re.fullmatch(r"[\w-]+", name) or not cells or not all(map(str.strip, cells)):
            raise UserError(
                f"--grid: cannot read {part[:80]!r}. Write it as 'beta=0.1,1;seed=0,1'."
            )
        if name in axes or name in _SHARED:
            why = "is named twice" if name in axes else "is the same for all runs"
            raise UserError(f"--grid: {name} {why}. Take it out of the grid, or list it once.")
        axes[name] = [cell.strip() for cell in cells]
    if not axes:
        raise UserError("--grid names no flag. Write it as 'beta=0.1,1;seed=0,1'.")
    return axes


def _points(axes: Mapping[str, list[str]]) -> Iterator[dict[str, str]]:
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def _options(base: list[str], point: Mapping[str, str]) -> TrainOptions:
    """A flag file comes first, so that the other swept flags replace its values."""
    ordered = sorted(point, key=lambda name: name != "flagfile")
    flags = [f"--{name}={point[name]}" for name in ordered]
    try:
        return flagfile.parse(
            TrainOptions, [*base, *["--eval_data="] * ("eval_data" in point), *flags]
        )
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
