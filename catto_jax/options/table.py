"""The settings of `table`."""

import dataclasses
import re

from catto_jax.options.base import option
from catto_jax.options.inputs import DataOptions, DeviceOptions
from catto_jax.runtime.errors import UserError

MOST_SAMPLES = 1024


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableOptions(DataOptions, DeviceOptions):
    models: tuple[str, ...] = option(
        (),
        "Hub names, model folders or run folders, as 'NAME=MODEL,NAME=MODEL'. The others are "
        "compared with the first.",
        required=True,
        with_commas=True,
    )
    eval_data: tuple[str, ...] = option(
        (), "Sets of questions, as for train: SOURCE, NAME=FILE.cfg or @READY_MADE.", required=True
    )
    output_dir: str = option(
        "", "Gets the tables and each cell's predictions. The same command resumes.", required=True
    )
    confidence_at: tuple[str, ...] = option((), "The values of k for Confidence@k. Default: 1,4,8.")
    num_samples: int = option(
        0,
        "Answers to sample for each open question, in every set; 0 leaves each set's own.",
        at_least=0,
        below=MOST_SAMPLES + 1,
    )
    temperature: float = option(1.0, "For the samples that --num_samples asks for.", above=0)
    max_new_tokens: int = option(
        0, "The most tokens in a generated answer; 0 leaves each set's own.", at_least=0
    )
    bins: int = option(10, "The number of confidence bins.", at_least=1, below=1001)
    resamples: int = option(
        1000, "Draws for ECE's 95% intervals; 0 gives no intervals.", at_least=0, below=100_001
    )
    seed: int = option(0, "For ECE's intervals and the noise floor.", at_least=0, below=2**31)

    def __post_init__(self) -> None:
        super().__post_init__()
        for text in self.confidence_at:
            if not re.fullmatch("[0-9]{1,4}", text) or not 1 <= int(text) <= MOST_SAMPLES:
                raise UserError(
                    f"--confidence_at={text[:80]} is not allowed: give whole numbers from 1 to "
                    f"{MOST_SAMPLES}."
                )
        if self.temperature != 1 and not self.num_samples:
            raise UserError("--temperature is for --num_samples. Add that flag, or leave this out.")

    @property
    def ks(self) -> list[int]:
        return sorted({*map(int, self.confidence_at)}) or [1, 4, 8]
