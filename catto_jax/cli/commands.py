"""Each command: its settings, the function that it calls, and its help."""

import pkgutil
from typing import Any, NamedTuple

from catto_jax.experiments.settings import CheckSettings, PlanSettings, QuickstartSettings
from catto_jax.experiments.sweep.settings import SweepSettings
from catto_jax.experiments.table.settings import TableSettings
from catto_jax.inference.settings import GenerateSettings, ScoreSettings
from catto_jax.methods.dca.settings import DcaSettings
from catto_jax.methods.litcab.settings import ClaimsSettings, LitcabSettings
from catto_jax.methods.task_calibration.settings import CompareSettings, DecideSettings
from catto_jax.predictions.settings import ApplySettings, CalibrateSettings
from catto_jax.reports.settings import EvaluateSettings
from catto_jax.runtime.settings import Settings
from catto_jax.training.settings import ExportSettings, TrainSettings


class Command(NamedTuple):
    settings: type[Settings]
    function: str  # Imported when it runs, so that help comes at once.
    about: str
    example: str
    many_hosts: bool = False  # Whether several processes can run it together.

    def run(self, settings: Settings) -> dict[str, Any]:
        function = pkgutil.resolve_name(f"catto_jax.{self.function}")
        result = getattr(function, "of_settings", function)(settings)
        return getattr(result, "summary", result)


COMMANDS = {
    "quickstart": Command(
        QuickstartSettings,
        "experiments.quickstart:quickstart",
        "Compare DPO, CATTO and the recommended recipe on a small generated task.",
        "--output_dir=runs/quickstart",
    ),
    "train": Command(
        TrainSettings,
        "training.run:run_training",
        "Train with DPO and a calibration term, or resume such a run.",
        "--model=MODEL --train_data=pairs.jsonl --output_dir=runs/first",
        many_hosts=True,
    ),
    "sweep": Command(
        SweepSettings,
        "experiments.sweep.run:sweep",
        "Train a grid of runs, and compare them in tables and a report.",
        "--model=MODEL --train_data=train.jsonl --eval_data=validation.jsonl "
        "--grid='calibration_weight=0,0.5;seed=0,1' --output_dir=runs/weights",
        many_hosts=True,
    ),
    "table": Command(
        TableSettings,
        "experiments.table.run:table",
        "Models by evaluation sets, in one table with intervals and an average.",
        "--models='dpo=runs/dpo,catto=runs/catto' --eval_data=science.jsonl,law.jsonl "
        "--output_dir=tables/main",
        many_hosts=True,
    ),
    "plan": Command(
        PlanSettings,
        "experiments.plan.run:plan",
        "Compile a run for TPUs or GPUs without any, and see whether it fits.",
        "--model=google/gemma-2-9b-it --topology=v6e-32",
    ),
    "check": Command(
        CheckSettings,
        "experiments.check.run:check",
        "Test the devices at hand on random weights, and measure their speed and memory.",
        "--mesh=fsdp=-1,tensor=2",
        many_hosts=True,
    ),
    "score": Command(
        ScoreSettings,
        "inference.predict:score",
        "Pairs to log-probabilities, or questions to predictions.",
        "--model=runs/first/model --data=questions.jsonl --output=scores.jsonl",
        many_hosts=True,
    ),
    "evaluate": Command(
        EvaluateSettings,
        "reports.evaluate:evaluate",
        "Predictions to metrics with intervals, and a report.",
        "--predictions=scores.jsonl --report=report.html",
    ),
    "calibrate": Command(
        CalibrateSettings,
        "predictions.calibrate:calibrate",
        "Fit a calibrator, to labels or to a base model's predictions.",
        "--method=daca --predictions=instruct.jsonl --reference=base.jsonl --output=daca.json",
    ),
    "apply": Command(
        ApplySettings,
        "predictions.calibrate:apply",
        "A calibrator and predictions to calibrated predictions.",
        "--calibrator=daca.json --predictions=new.jsonl --output=calibrated.jsonl",
    ),
    "generate": Command(
        GenerateSettings,
        "inference.predict:generate",
        "Questions to answers with their confidence; of several samples, the surest.",
        "--model=runs/first/model --data=questions.jsonl --output=answers.jsonl --num_samples=8",
        many_hosts=True,
    ),
    "decide": Command(
        DecideSettings,
        "methods.task_calibration.decide:write_decisions",
        "Beliefs to the decisions of least expected loss (MBR).",
        "--predictions=beliefs.jsonl --task_loss=l1 --output=decisions.jsonl",
    ),
    "compare": Command(
        CompareSettings,
        "methods.task_calibration.compare:compare",
        "On one task: task-calibrated MBR beside the other ways to decide.",
        "--model=HuggingFaceTB/SmolLM2-360M-Instruct --task=sst5 --data=sst_dev.txt "
        "--output_dir=runs/sst5",
    ),
    "dca": Command(
        DcaSettings,
        "methods.dca.run:dca",
        "Make the confidence that a model states match the one that it has (DCA).",
        "--flagfile=configs/dca_small.cfg --train_data=train.jsonl --eval_data=held_out.jsonl "
        "--output_dir=runs/dca",
    ),
    "litcab": Command(
        LitcabSettings,
        "methods.litcab.run:litcab",
        "Calibrate free-text answers with one layer on a frozen model (LitCab).",
        "--flagfile=configs/litcab_small.cfg --train_data=train.jsonl "
        "--eval_data=held_out.jsonl --output_dir=runs/litcab",
    ),
    "claims": Command(
        ClaimsSettings,
        "methods.litcab.claims:claims",
        "Long answers to a confidence for each claim.",
        "--model=runs/first/model --data=biographies.jsonl --output_dir=runs/claims",
    ),
    "export": Command(
        ExportSettings,
        "training.export:export",
        "A run's checkpoint to a Hugging Face folder.",
        "--run_dir=runs/first --output=first-bf16 --export_dtype=bfloat16",
    ),
}
