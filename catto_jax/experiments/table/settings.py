"""The settings of `table`."""

import re

from catto_jax.data.settings import DataSettings
from catto_jax.inference.settings import DeviceSettings
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.settings import setting

MOST_SAMPLES = 1024


class TableSettings(DataSettings, DeviceSettings):
    models: tuple[str, ...] = setting(
        (),
        "Hub names, model folders or run folders, as 'NAME=MODEL,NAME=MODEL'. The others are "
        "compared with the first.",
        required=True,
        with_commas=True,
    )
    eval_data: tuple[str, ...] = setting(
        (), "Sets of questions, as for train: SOURCE, NAME=FILE.cfg or @READY_MADE.", required=True
    )
    output_dir: str = setting(
        "", "Gets the tables and each cell's predictions. The same command resumes.", required=True
    )
    confidence_at: tuple[str, ...] = setting(
        (), "The values of k for Confidence@k. Default: 1,4,8."
    )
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
    bins: int = setting(10, "The number of confidence bins.", at_least=1, below=1001)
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
            raise UserError("`temperature` is for `num_samples`. Add that flag, or leave this out.")

    @property
    def ks(self) -> list[int]:
        return sorted({*map(int, self.confidence_at)}) or [1, 4, 8]
