"""A whole run, from flags to a model and a report; and exporting one of its checkpoints."""

import contextlib
import dataclasses
import logging
from typing import Any, NamedTuple

from catto_jax import files, flagfile, hosts
from catto_jax.errors import UserError
from catto_jax.models import weights
from catto_jax.models.attention.choice import proven
from catto_jax.models.decoder import Model
from catto_jax.models.hub import Pretrained, open_pretrained
from catto_jax.models.sharding import make_mesh
from catto_jax.models.spec import ModelSpec
from catto_jax.options import ExportOptions, TrainOptions
from catto_jax.reports.page import write_report
from catto_jax.reports.summary import Summary, figures
from catto_jax.training.checkpoints import restore_weights, saved_steps
from catto_jax.training.evaluation import stored_results
from catto_jax.training.folder import Record, RunFolder
from catto_jax.training.job import Job, prepare_job, read_inputs, with_lora
from catto_jax.training.logs import read_history
from catto_jax.training.loop import Trainer

_log = logging.getLogger(__name__)


class Finished(NamedTuple):
    folder: RunFolder
    history: list[dict[str, Any]]
    evaluations: dict[str, dict[str, Summary]]  # By set, "before" and "after".

    def result(self) -> dict[str, Any]:
        """What `catto train` prints."""
        last = self.history[-1] if self.history else {}
        return {
            "model": str(self.folder.model) if self.folder.model.exists() else None,
            "report": str(self.folder.report),
            **{name: last.get(name) for name in ("step", "loss", "dpo_loss", "calibration_loss")},
            "eval": {
                name: {when: figures(summary) for when, summary in both.items()}
                for name, both in self.evaluations.items()
            },
        }


def train(options: TrainOptions) -> Finished:
    """Starts the run, or resumes the one in its folder."""
    with contextlib.ExitStack() as held:
        with hosts.sharing_errors():
            folder = RunFolder(options.output_dir)
            if (old := folder.record()) and options.dtype == "auto":
                options = dataclasses.replace(options, dtype=old.options.dtype)
            inputs = read_inputs(options)
            old = held.enter_context(folder.claimed())
            job = prepare_job(options, inputs, folder, old)
        if hosts.on_leader(lambda: _is_finished(job, folder, old)):
            _log.info("%s is finished.", folder.path)
        else:
            _run(job, folder, new=not old)
        return _finished(job, folder) if hosts.is_leader() else Finished(folder, [], {})


def _is_finished(job: Job, folder: RunFolder, old: Record | None) -> bool:
    """Whether the folder holds all that the command would write. The report is written last."""
    options = job.record.options
    return bool(
        old
        and old.options.export_dtype == options.export_dtype
        and folder.saved_step == options.max_steps
        and folder.report.exists()
        and (folder.model.exists() or not options.save_model)
        and all(
            {0, options.max_steps} <= steps.keys() for steps in _evaluations(job, folder).values()
        )
    )


def _evaluations(job: Job, folder: RunFolder) -> dict[str, dict[int, Summary]]:
    return stored_results(folder.evaluations, job.eval_sets, job.record.options.max_steps)


def _finished(job: Job, folder: RunFolder) -> Finished:
    steps = job.record.options.max_steps
    evaluations = {
        name: {"before": by_step[0], "after": by_step[steps]}
        for name, by_step in _evaluations(job, folder).items()
    }
    return Finished(folder, read_history(folder.metrics, steps), evaluations)


def _run(job: Job, folder: RunFolder, new: bool) -> None:
    hosts.on_leader(lambda: _begin(job, folder, new))
    job = dataclasses.replace(job, spec=proven(job.spec))
    options, notes = job.record.options, [_describe(job), *job.notes]
    for note in notes:
        _log.info("%s", note)

    model = Trainer(job, folder).run()
    if options.save_model:
        with files.on_disk(folder.description) as description:
            weights.export(
                model, open_pretrained(str(description)), folder.model, options.export_dtype
            )

    def report() -> None:
        _, history, evaluations = _finished(job, folder)
        write_report(
            folder.report,
            title=f"Training run: {folder.path.resolve().name}",
            notes=notes,
            evaluations=evaluations,
            runs={"run": history} if history else {},
            flags=flagfile.render(options),
        )

    hosts.on_leader(report)


def _begin(job: Job, folder: RunFolder, new: bool) -> None:
    files.remove(folder.report)
    if new:
        files.remove(folder.evaluations)
        with files.staged(folder.description) as scratch:
            weights.save_description(job.policy.source, job.policy.encoder.tokenizer, scratch)
    folder.write(job.record)


def export(options: ExportOptions) -> dict[str, Any]:
    """Writes a checkpoint as a Hugging Face folder. Only a LoRA run needs its starting model."""
    folder, output = RunFolder(options.run_dir), files.shared_path(options.output).resolve()
    record, steps = folder.record(), saved_steps(folder.checkpoints)
    if not record or not steps:
        raise UserError(f"{folder.path} has no checkpoint. Give a run's --output_dir as --run_dir.")
    if (step := options.step or steps[-1]) not in steps:
        raise UserError(f"{folder.path} has no checkpoint at step {step}. Choose from {steps}.")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output} is in use, and was left as it is. Name a new or empty folder.")

    with files.on_disk(folder.description) as local:
        description = open_pretrained(str(local))
        model = _restore(description, folder, record, step, options.model)
        weights.export(model, description, output, options.export_dtype)
    return {"model": str(output), "step": step, "dtype": options.export_dtype}


def _restore(
    description: Pretrained, folder: RunFolder, record: Record, step: int, moved: str
) -> Model:
    architecture = description.architecture
    spec = with_lora(ModelSpec(architecture, make_mesh("", architecture)), record.options)
    frozen = {}
    if spec.lora_rank:
        source = open_pretrained(moved or record.options.model)
        if source.fingerprint != record.fingerprints["model"]:
            raise UserError(
                f"{source.name} is not the model that these adapters were trained on. "
                "Name the original with --model."
            )
        frozen = weights.load_weights(source, spec)
    return Model(spec, frozen | restore_weights(folder.checkpoints, step, spec))


def _describe(job: Job) -> str:
    options, spec = job.record.options, job.spec
    weights = {"DPO": options.dpo_weight, "SFT": options.sft_weight, "KL": options.kl_weight}
    if options.calibration != "none":
        weights[f"the {options.calibration} term"] = options.calibration_weight
    terms = " + ".join(f"{weight:g} × {name}" for name, weight in weights.items() if weight)
    mesh = ",".join(f"{axis}={size}" for axis, size in spec.mesh.shape.items())
    trained = f"LoRA rank {spec.lora_rank}" if spec.lora_rank else "all weights"
    trained += f" on the last {options.lora_layers} layers" if spec.trunk_layers else ""
    return (
        f"{options.model}, {trained}: "
        f"{terms or 'no loss'}{', then RCFT' if options.rcft_steps else ''}, "
        f"{options.max_steps} updates of {options.batch_size} pairs. Computed in {spec.dtype} on "
        f"{spec.mesh.size} × {spec.mesh.devices.flat[0].device_kind} ({mesh}), in rows of "
        f"{job.shape.slots} slots, with {spec.attention} attention"
        f"{', rematerialised' if spec.remat else ''}."
    )
