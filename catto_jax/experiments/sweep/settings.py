"""The settings of `sweep`."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from catto_jax.data.settings import Rows, as_rows
from catto_jax.inference.settings import ModelSetting, as_model
from catto_jax.runtime.errors import BadKeyword, UserError
from catto_jax.runtime.flag_files import as_text
from catto_jax.runtime.settings import Converted, Place, argument, setting
from catto_jax.training.settings import TrainSettings

PLAIN = (str, bool, int, float)  # Values that are their own names.


@dataclasses.dataclass(frozen=True)
class Axes:
    """One part of a grid: for each setting, its values, each after the name that it was given."""

    values: Mapping[str, list[tuple[str, Any]]]

    def __str__(self) -> str:
        """As a command takes it."""

        def text(name: str, value: Any) -> str:
            shown = as_text(value) if isinstance(value, PLAIN) else name or type(value).__name__
            return f'"{shown}"' if {*shown} & {*",;"} else shown

        axes = self.values.items()
        return ";".join(f"{key}={','.join(text(*each) for each in own)}" for key, own in axes)


def _as_grid(given: Any, name: str) -> tuple[str | Axes, ...]:
    def listed(values: Any) -> list[tuple[str, Any]]:
        if isinstance(values, Mapping):
            return [(str(key), plain(value)) for key, value in values.items()]
        # An optimiser is a named tuple.
        is_one = (
            isinstance(values, str)
            or hasattr(values, "_fields")
            or not isinstance(values, Iterable)
        )
        return [("", plain(value)) for value in ([values] if is_one else values)]

    def plain(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, Iterator):  # Every run that has it needs all of it.
            return [*value]
        return value.item() if getattr(value, "shape", None) == () else value

    parts = [*given] if isinstance(given, list | tuple) else [given]
    if not all(isinstance(part, str | Mapping | Axes) for part in parts):
        raise BadKeyword(
            f"`{name}` is {given!r:.80}. Give a dict such as {{'beta': [0.1, 1]}}, or several."
        )
    return tuple(
        Axes({str(key): listed(values) for key, values in part.items()})
        if isinstance(part, Mapping)
        else part
        for part in parts
    )


GridPart = str | Mapping[str, Any]


class SweepSettings(TrainSettings):
    model: ModelSetting = argument(
        "As for train. Give it here or in the grid.", kw_only=False, default="", convert=as_model
    )
    train_data: Rows = argument(
        "As for train. Give it here or in the grid.", kw_only=False, default="", convert=as_rows
    )
    output_dir: Place = setting(
        "", "Gets a folder for each run, and the results. The same command resumes.", required=True
    )
    grid: Converted[GridPart | Iterable[GridPart], tuple[str | Axes, ...]] = setting(
        (),
        "Values to cross, as 'beta=0.1,1;seed=0,1'. Each further grid adds its runs.",
        convert=_as_grid,
        required=True,
        with_commas=True,
    )
    num_shards: int = setting(1, "How many machines share the runs.", at_least=1)
    shard_index: int = setting(0, "This machine's number, from 0.", at_least=0)
    fit_temperature_on: str = setting(
        "", "One of `eval_data`. The others are also shown after temperature scaling on it."
    )

    def check_combinations(self) -> None:
        """The grid has yet to complete the settings of `train`, so each run checks its own."""
        if self.shard_index >= self.num_shards:
            raise UserError("`shard_index` counts from 0, and must be below `num_shards`.")
