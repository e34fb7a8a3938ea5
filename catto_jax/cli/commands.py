"""Each command: its settings, its help, and its one call. What it calls is imported only then."""

from collections.abc import Callable
from typing import Any, NamedTuple

import catto_jax
from catto_jax.experiments.settings import CheckSettings, PlanSettings, QuickstartSettings
from catto_jax.experiments.sweep.settings import SweepSettings
from catto_jax.experiments.table.settings import TableSettings
from catto_jax.inference.settings import EstimateSettings, GenerateSettings, ScoreSettings
from catto_jax.methods.dca.settings import DcaSettings
from catto_jax.methods.litcab.settings import ClaimsSettings, LitcabSettings
from catto_jax.methods.task_calibration.settings import CompareSettings, DecideSettings
from catto_jax.predictions.settings import ApplySettings, CalibrateSettings
from catto_jax.reports.settings import EvaluateSettings
from catto_jax.runtime.settings import Settings
from catto_jax.training.settings import ExportSettings, TrainSettings

Keywords = dict[str, Any]
Result = dict[str, Any]


class Command(NamedTuple):
    settings: type[Settings]  # Each is a flag.
    run: Callable[[Keywords], Result]  # From the flags that were given. Its docstring is the help.
    example: str
    many_hosts: bool  # Whether several processes can run it together.


COMMANDS: dict[str, Command] = {}


def command(
    settings: type[Settings], example: str, many_hosts: bool = False
) -> Callable[..., None]:
    def add(run: Callable[[Keywords], Result]) -> None:
        COMMANDS[run.__name__] = Command(settings, run, example, many_hosts)

    return add


@command(QuickstartSettings, "--output_dir=runs/quickstart")
def quickstart(keywords: Keywords) -> Result:
    """Compare DPO, CATTO and the recommended recipe on a few generated pairs."""
    from catto_jax.experiments.quickstart import quickstart

    return quickstart(QuickstartSettings.of(keywords))


@command(
    TrainSettings, "--model=MODEL --train_data=pairs.jsonl --output_dir=runs/first", many_hosts=True
)
def train(keywords: Keywords) -> Result:
    """Train with DPO and a calibration term, or resume such a run."""
    from catto_jax.training.run import run_training

    # `catto_jax.train` is this call too, but it also reads the model of a finished run.
    return run_training(TrainSettings.of(keywords)).summary


@command(
    SweepSettings,
    "--model=MODEL --train_data=train.jsonl --eval_data=validation.jsonl "
    "--grid='calibration_weight=0,0.5;seed=0,1' --output_dir=runs/weights",
    many_hosts=True,
)
def sweep(keywords: Keywords) -> Result:
    """Train a grid of runs, and compare them in tables and a report."""
    return catto_jax.sweep(**keywords).summary


@command(
    TableSettings,
    "--models='dpo=runs/dpo,catto=runs/catto' --eval_data=science.jsonl,law.jsonl "
    "--output_dir=tables/main",
    many_hosts=True,
)
def table(keywords: Keywords) -> Result:
    """Models by evaluation sets, in one table with intervals and an average."""
    return catto_jax.table(**keywords).summary


@command(PlanSettings, "--model=google/gemma-2-9b-it --topology=v6e-32")
def plan(keywords: Keywords) -> Result:
    """Compile a run for TPUs or GPUs without any, and see whether it fits."""
    from catto_jax.experiments.plan.run import plan

    return plan(PlanSettings.of(keywords))


@command(CheckSettings, "--mesh=fsdp=-1,tensor=2", many_hosts=True)
def check(keywords: Keywords) -> Result:
    """Test the devices at hand on random weights, and measure their speed and memory."""
    from catto_jax.experiments.check.run import check

    return check(CheckSettings.of(keywords))


@command(
    ScoreSettings,
    "--model=runs/first/model --data=questions.jsonl --output=scores.jsonl",
    many_hosts=True,
)
def score(keywords: Keywords) -> Result:
    """Pairs to log-probabilities, or questions to predictions."""
    return catto_jax.score(**keywords).summary


@command(EvaluateSettings, "--predictions=scores.jsonl --report=report.html")
def evaluate(keywords: Keywords) -> Result:
    """Predictions to metrics with intervals, and a report."""
    return catto_jax.evaluate(**keywords)


@command(
    CalibrateSettings,
    "--method=daca --predictions=instruct.jsonl --reference=base.jsonl --output=daca.json",
)
def calibrate(keywords: Keywords) -> Result:
    """Fit a calibrator, to labels or to a base model's predictions."""
    return catto_jax.calibrate(**keywords).summary


@command(ApplySettings, "--calibrator=daca.json --predictions=new.jsonl --output=calibrated.jsonl")
def apply(keywords: Keywords) -> Result:
    """A calibrator and predictions to calibrated predictions."""
    from catto_jax.predictions.calibrate import apply

    return apply(ApplySettings.of(keywords))


@command(
    GenerateSettings,
    "--model=runs/first/model --data=questions.jsonl --output=answers.jsonl --num_samples=8",
    many_hosts=True,
)
def generate(keywords: Keywords) -> Result:
    """Questions to answers with their confidence; of several samples, the surest."""
    return catto_jax.generate(**keywords).summary


@command(EstimateSettings, "--data=answers.csv --output=estimates.jsonl")
def estimate(keywords: Keywords) -> Result:
    """Another system's answers to a confidence and, with a calibrator, a decision."""
    return catto_jax.estimate(**keywords).summary


@command(DecideSettings, "--predictions=beliefs.jsonl --task_loss=l1 --output=decisions.jsonl")
def decide(keywords: Keywords) -> Result:
    """Beliefs to the decisions of least expected loss (MBR)."""
    from catto_jax.methods.task_calibration.decide import write_decisions

    return write_decisions(DecideSettings.of(keywords))


@command(
    CompareSettings,
    "--model=HuggingFaceTB/SmolLM2-360M-Instruct --task=sst5 --data=sst_dev.txt "
    "--output_dir=runs/sst5",
)
def compare(keywords: Keywords) -> Result:
    """On one task: task-calibrated MBR beside the other ways to decide."""
    return catto_jax.compare(**keywords).summary


@command(
    DcaSettings,
    "--flagfile=configs/dca_small.cfg --train_data=train.jsonl --eval_data=held_out.jsonl "
    "--output_dir=runs/dca",
)
def dca(keywords: Keywords) -> Result:
    """Make the confidence that a model states match the one that it has (DCA)."""
    return catto_jax.dca(**keywords).summary


@command(
    LitcabSettings,
    "--flagfile=configs/litcab_small.cfg --train_data=train.jsonl --eval_data=held_out.jsonl "
    "--output_dir=runs/litcab",
)
def litcab(keywords: Keywords) -> Result:
    """Calibrate free-text answers with one layer on a frozen model (LitCab)."""
    return catto_jax.litcab(**keywords).summary


@command(
    ClaimsSettings, "--model=runs/first/model --data=biographies.jsonl --output_dir=runs/claims"
)
def claims(keywords: Keywords) -> Result:
    """Long answers to a confidence for each claim."""
    return catto_jax.claims(**keywords).summary


@command(ExportSettings, "--run_dir=runs/first --output=first-bf16 --export_dtype=bfloat16")
def export(keywords: Keywords) -> Result:
    """A run's checkpoint to a Hugging Face folder."""
    from catto_jax.training.export import export

    return export(ExportSettings.of(keywords))
