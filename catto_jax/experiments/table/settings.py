"""The settings of `table`."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Union

from catto_jax.data.settings import DataSettings
from catto_jax.inference.set_names import Sets, as_sets
from catto_jax.inference.settings import AnyModel, DeviceSettings, as_model
from catto_jax.predictions.settings import bins_setting
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.settings import Converted, Names, Place, argument, setting

if TYPE_CHECKING:
    from catto_jax.inference.language_model import LanguageModel
    from catto_jax.training.run import Run

MOST_SAMPLES = 1024

_Entry = Union[AnyModel, "Run"]


@dataclasses.dataclass(frozen=True)
class NamedModel:
    name: str
    model: "LanguageModel | str"

    def __str__(self) -> str:
        return f"{self.name}={self.model}"


def _as_models(given: Any, name: str) -> tuple[str | NamedModel, ...]:
    """A run stands for its model. Text stays as it is, since it may name several."""

    def model(entry: Any) -> "LanguageModel | str":
        return as_model(getattr(entry, "model", entry), name)

    def unnamed(entry: Any) -> str | NamedModel:
        if isinstance(entry, NamedModel):
            return entry
        return found if isinstance(found := model(entry), str) else NamedModel(found.name, found)

    if isinstance(given, Mapping):
        return tuple(NamedModel(str(key), model(entry)) for key, entry in given.items())
    return tuple(
        map(
            unnamed,
            given if isinstance(given, Iterable) and not isinstance(given, str) else [given],
        )
    )


class TableSettings(DataSettings, DeviceSettings):
    models: Converted[
        Mapping[str, _Entry] | Iterable[_Entry] | _Entry, tuple[str | NamedModel, ...]
    ] = argument(
        "Hub names, model folders or run folders, as 'NAME=MODEL,NAME=MODEL'.",
        kw_only=False,
        default=(),
        convert=_as_models,
        with_commas=True,
    )
    eval_data: Sets = setting(
        (),
        "Sets of questions, as for train: SOURCE, NAME=FILE.cfg or @READY_MADE.",
        convert=as_sets,
        required=True,
    )
    baseline: str = setting("", "The model that the others are compared with. Default: the first.")
    output_dir: Place = setting(
        "", "Gets the tables and each cell's predictions. The same command resumes.", required=True
    )
    confidence_at: Names = setting((), "The values of k for Confidence@k. Default: 1,4,8.")
    num_samples: int = setting(
        0,
        "Answers to sample for each open question, in every set; 0 leaves each set's own.",
        at_least=0,
        below=MOST_SAMPLES + 1,
    )
    temperature: float = setting(1.0, "For the samples that `num_samples` asks for.", above=0)
    max_new_tokens: int = setting(
        0, "The most tokens in a generated answer; 0 leaves each set's own.", at_least=0
    )
    bins: int = bins_setting()
    resamples: int = setting(
        1000, "Draws for ECE's 95% intervals; 0 gives no intervals.", at_least=0, below=100_001
    )
    seed: int = setting(0, "For ECE's intervals and the noise floor.", at_least=0, below=2**31)

    def check_combinations(self) -> None:
        super().check_combinations()
        for text in self.confidence_at:
            if not re.fullmatch("[0-9]{1,4}", text) or not 1 <= int(text) <= MOST_SAMPLES:
                raise UserError(
                    f"`confidence_at={text[:80]}` is not allowed: give whole numbers from 1 to "
                    f"{MOST_SAMPLES}."
                )
        if self.temperature != 1 and not self.num_samples:
            raise UserError("`temperature` is for `num_samples`. Give that too, or leave this out.")

    @property
    def ks(self) -> list[int]:
        return sorted({*map(int, self.confidence_at)}) or [1, 4, 8]
