"""Direct confidence alignment: ask, parse, build pairs, train, and ask again."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from catto_jax import calibrators
from catto_jax.data.readers.open_questions import require_answers, some_of
from catto_jax.data.records import OpenQuestion
from catto_jax.inference.journal import Journal
from catto_jax.inference.loading import LanguageModel, open_model
from catto_jax.inference.responses import sampling
from catto_jax.methods.dca import alignment, asking
from catto_jax.methods.dca.pairs import Aligning, aligning_pairs, format_examples
from catto_jax.methods.dca.settings import DcaSettings
from catto_jax.methods.dca.soft_targets import SoftTargets
from catto_jax.methods.questions import train_and_held_out
from catto_jax.methods.stages import SFT_ALONE, begun_stages, check_stages, train_stage
from catto_jax.predictions import chance
from catto_jax.predictions.returned import Line
from catto_jax.reports import page, sections
from catto_jax.reports.summary import figures
from catto_jax.runtime import files, flag_files, folders
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.settings import declared
from catto_jax.training.folder import FORMER_DEFAULTS, RunFolder
from catto_jax.training.run import Run
from catto_jax.training.settings import AUTO_WARMUP, TuningSettings

_LETTERED = "{question}\n{choices}"
# Flags that decide no training, or only through the questions, whose hash is compared.
_FREE = ("train_data", "eval_data", "output_dir", "max_eval_rows")
_OF_ALIGNING_ALONE = (
    *("beta", "learning_rate", "warmup_steps", "align_to", "over_options"),
    *("num_samples", "temperature", "max_new_tokens", "loss", "target_spread"),
)
_SINCE_RELEASE = {"--loss": "dpo", "--lora_layers": 0}  # What a stage that lacks them ran with.
_LOSSES = {"dpo": "DPO", "soft_targets": "Soft targets"}
_WEIGHTS = "the model's weights (--model)"

_log = logging.getLogger(__name__)


def dca(options: DcaSettings) -> dict[str, Any]:
    train, held_out = _questions(options)
    model = open_model(options)
    with folders.claimed(options.output_dir, "dca") as folder:
        begun = _begun_by_release(folder) | begun_stages(folder)
        begun = {stage: _SINCE_RELEASE | settings for stage, settings in begun.items()}
        for settings in begun.values() if options.dtype == "auto" else ():
            model = model.with_options(dtype=settings["--dtype"])
        if any((r := RunFolder(str(folder / s)).record()) and r.verbatim_chats for s in begun):
            model = model.with_encoder(model.verbatim_encoder())
        options = _with_begun_warmup(options, folder, begun)
        stages = _settings_of_stages(model, train, options)
        check_stages(folder, begun, stages)
        tuning = options.part(TuningSettings).recorded()

        def ask(model: LanguageModel, questions: Sequence[OpenQuestion], name: str) -> list[Line]:
            """Samples of the training questions, and one greedy answer to each held-out one."""
            temperature = options.temperature if questions is train else 0
            decoding = sampling(options.max_new_tokens, options.num_samples, temperature)
            journal = Journal.beside(folder / f"{name}.jsonl")
            seed, over_options = options.seed, options.over_options
            return asking.ask(
                model, questions, decoding, journal, seed=seed, over_options=over_options
            )

        if steps := options.format_steps:
            asked = some_of(train, steps * options.batch_size, options.seed)
            examples = format_examples(
                model, asked, Journal(folder / "format.journal"), options.seed
            )
            flags = tuning | SFT_ALONE | {"max_steps": steps, "warmup_steps": steps // 10}
            flags["learning_rate"] = options.format_learning_rate
            if record := RunFolder(str(folder / "format")).record():
                flags["beta"] = record.settings.beta  # SFT does not read it, so it may change.
            model = train_stage(model, examples, folder, "format", stages["format"], **flags).model
        answers = ask(model, train, "train_answers")
        aligning = aligning_pairs(
            train, answers, calibrated=options.align_to == "calibrated", soft=options.loss != "dpo"
        )
        counts, calibrator = aligning.counts, aligning.calibrator
        if not aligning.pairs:
            files.write_jsonl(folder / "train_answers.jsonl", answers)
            raise _nothing_to_train_on(answers, counts)
        _log.info("%s", _describe(options, counts))
        lines = {"before": ask(model, held_out, "before")}
        run = _align(model, aligning, folder, stages[options.loss], options)
        del model
        lines["after"] = ask(run.model, held_out, "after")

        for name, each in ({"train_answers": answers} | lines).items():
            files.write_jsonl(folder / f"{name}.jsonl", each)
        files.remove(folder / "calibrator.json")
        if calibrator:
            files.write_json(folder / "calibrator.json", calibrators.to_dict(calibrator))
        summaries = {when: alignment.summarize_stated(each) for when, each in lines.items()}
        warnings = [text for when in lines for text in alignment.warnings(when, lines[when])]
        warnings = [*_at_chance(train, answers), *warnings]
        for warning in warnings:
            _log.warning("Warning: %s", warning)
        page.write_report(
            folder / "report.html",
            title="Stated and internal confidence (DCA)",
            notes=[_describe(options, counts), *warnings],
            evaluations={},
            runs={},
            more=[
                *alignment.sections_of(lines, summaries),
                sections.training_section({_LOSSES[options.loss]: run.history}),
            ],
            flags=flag_files.render(options),
        )
    return {
        "model": run.summary["model"],
        "report": str(folder / "report.html"),
        "pairs": counts,
        **{when: figures(summary) for when, summary in summaries.items()},
        "warnings": warnings,
    }


def _with_begun_warmup(
    options: DcaSettings, folder: Path, begun: Mapping[str, Mapping[str, Any]]
) -> DcaSettings:
    """Unless the command gives one. A format stage shows only which defaults it had."""
    if options.warmup_steps != AUTO_WARMUP:
        return options
    taught = RunFolder(str(folder / "format")).record()
    if taught and taught.settings.sft_mean == FORMER_DEFAULTS["sft_mean"]:
        options = dataclasses.replace(options, warmup_steps=FORMER_DEFAULTS["warmup_steps"])
    noted = (begun[loss]["--warmup_steps"] for loss in _LOSSES if loss in begun)
    return dataclasses.replace(options, warmup_steps=next(noted, options.warmup_steps))


def _align(
    model: LanguageModel,
    aligning: Aligning,
    folder: Path,
    settings: dict[str, Any],
    options: DcaSettings,
) -> Run:
    flags, own = options.part(TuningSettings).recorded(), []
    if options.loss == "soft_targets":
        updates = math.ceil(options.num_train_epochs * len(aligning.pairs) / options.batch_size)
        flags |= {"max_steps": options.max_steps or updates, "dpo_weight": 0.0}
        own = [SoftTargets(aligning.targets, options.target_spread, flags["max_steps"])]
    return train_stage(model, aligning.pairs, folder, options.loss, settings, own, **flags)


def _questions(options: DcaSettings) -> tuple[list[OpenQuestion], list[OpenQuestion]]:
    train, held_out = train_and_held_out(options, options, _LETTERED)
    for question in (*train, *held_out):
        if options.over_options and not question.options:
            raise UserError(f"{question.where}: `over_options` needs 'choices'. Add them.")
    if options.align_to == "calibrated":
        require_answers(train, "`align_to='calibrated'`")
    return [*map(asking.with_format, train)], [*map(asking.with_format, held_out)]


def _at_chance(questions: Sequence[OpenQuestion], answers: Sequence[Line]) -> list[str]:
    """Each question counts once, however many samples it has."""
    right = {line["id"]: line["correct"] for line in answers if "correct" in line}
    graded = [(right[q.id], len(q.options)) for q in questions if q.id in right]
    return chance.of_answers(*np.array(graded, int).reshape(-1, 2).T)


def _settings_of_stages(
    model: LanguageModel, train: Sequence[OpenQuestion], options: DcaSettings
) -> dict[str, dict[str, Any]]:
    """What decides each stage's training. The trainer itself compares its length."""
    fixed = [name for name, each in declared(DcaSettings).items() if not each.rules.may_change]
    flags = {name: getattr(options, name) for name in fixed if name not in _FREE}
    flags["dtype"] = model.spec.dtype
    if not options.format_steps:
        del flags["format_learning_rate"]
    del flags["target_spread" if options.loss == "dpo" else "beta"]
    contents = {
        _WEIGHTS: model.fingerprint,
        "the tokenizer or its chat template (--tokenizer)": model.encoder.fingerprint,
        "the training questions (--train_data, less those of --eval_data, as they are worded)": (
            files.digest(train)
        ),
    }
    return {
        "format": contents | {f"--{k}": v for k, v in flags.items() if k not in _OF_ALIGNING_ALONE},
        **dict.fromkeys(_LOSSES, contents | {f"--{k}": v for k, v in flags.items()}),
    }


def _begun_by_release(folder: Path) -> dict[str, dict[str, Any]]:
    """Release 0.1 kept no settings of stages. These are the ones that its runs show."""
    begun: dict[str, dict[str, Any]] = {}
    for stage in ("format", "dpo"):
        if not (record := RunFolder(str(folder / stage)).record()):
            continue
        run = record.settings
        flags = run.part(TuningSettings).recorded() | {"dtype": run.dtype}
        settings = {f"--{name}": value for name, value in flags.items()}
        if stage == "format":
            settings |= {"--format_steps": run.max_steps}
            settings |= {"--format_learning_rate": run.learning_rate}
        elif not begun:
            settings |= {"--format_steps": 0}
        begun[stage] = settings | ({} if begun else {_WEIGHTS: record.fingerprints["model"]})
    return begun


def _nothing_to_train_on(answers: Sequence[Line], counts: dict[str, int]) -> UserError:
    example = next(line["text"] for line in answers if "text" in line)
    return UserError(
        f"Nothing is left to train on: {counts['unread']} response(s) do not give an answer "
        f"and then 'Probability: X%', and {counts['already_equal']} state their own confidence "
        f"already. One reads {example[:100]!r}. Teach the format first with `format_steps=50`, "
        "or raise `max_new_tokens`."
    )


def _describe(options: DcaSettings, counts: dict[str, int]) -> str:
    taught = f", after {options.format_steps} updates on the format" if options.format_steps else ""
    return (
        f"{options.model}{taught}: {counts['used']:,} pairs align its stated confidence to its "
        f"{options.align_to} one. Left out: {counts['unread']:,} response(s) that could not be "
        f"read, {counts['already_equal']:,} whose number was right already, and "
        f"{counts['skipped']:,} question(s) that pass the model's context."
    )
