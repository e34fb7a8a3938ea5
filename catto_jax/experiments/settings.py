"""The settings of `plan`, `check` and `quickstart`."""

from catto_jax.data.settings import Rows, as_rows
from catto_jax.inference.settings import DeviceSettings
from catto_jax.runtime.settings import Place, Settings, argument, setting
from catto_jax.training.settings import TrainSettings


class PlanSettings(TrainSettings):
    topology: str = setting("", "A TPU slice or GPUs: v5e-256, tpu7x-64, h100-8.", required=True)
    num_slices: int = setting(1, "How many such TPU slices.", at_least=1, below=257)
    train_data: Rows = argument(
        "Not read: the plan is for the fullest rows.", kw_only=False, default="", convert=as_rows
    )
    output_dir: Place = setting("", "Not written.")


class CheckSettings(DeviceSettings):
    model: str = setting(
        "", "Whose sizes to take; its weights are not read. Default: a Llama that suits the device."
    )
    row_length: int = setting(
        0, "Slots a row in the timed updates; 0 suits the device.", at_least=0, below=2**17 + 1
    )
    peak_tflops: float = setting(0.0, "A chip's peak TFLOP/s, if it is not known.", at_least=0)
    output: str = setting("runs/check.json", "The file that gets the result.", required=True)


class QuickstartSettings(Settings):
    output_dir: Place = setting(
        "runs/quickstart", "Where the data, runs and report go.", required=True
    )
    model: str = setting(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "The model to train.", required=True
    )
    max_steps: int = setting(16, "Updates in each run.", at_least=1)
    seed: int = setting(0, "For the runs; the pairs stay the same.", at_least=0, below=2**31)
