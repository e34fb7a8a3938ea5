"""The settings of `sweep`."""

from catto_jax.data.settings import (
    Rows,
    as_rows,
)
from catto_jax.inference.settings import ModelSetting, as_model
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.settings import Place, argument, setting
from catto_jax.training.settings import TrainSettings


class PartialTrainSettings(TrainSettings):
    """Flags that a grid has yet to complete. Each run checks its own against each other."""

    def check_combinations(self) -> None:
        pass


class SweepSettings(PartialTrainSettings):
    model: ModelSetting = argument(
        "As for train. Give it here or in the grid.", kw_only=False, default="", convert=as_model
    )
    train_data: Rows = argument(
        "As for train. Give it here or in the grid.", kw_only=False, default="", convert=as_rows
    )
    output_dir: Place = setting(
        "", "Gets a folder for each run, and the results. The same command resumes.", required=True
    )
    grid: tuple[str, ...] = setting(
        (),
        "Values to cross, as 'beta=0.1,1;seed=0,1'. Repeat it to add further runs.",
        required=True,
        with_commas=True,
    )
    num_shards: int = setting(1, "How many machines share the runs.", at_least=1)
    shard_index: int = setting(0, "This machine's number, from 0.", at_least=0)
    fit_temperature_on: str = setting(
        "", "One of `eval_data`. The others are also shown after temperature scaling on it."
    )

    def check_combinations(self) -> None:
        super().check_combinations()
        if self.shard_index >= self.num_shards:
            raise UserError("`shard_index` counts from 0, and must be below `num_shards`.")
