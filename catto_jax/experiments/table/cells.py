"""Filling a table: every set is checked first, and a model that fails does not stop the rest."""

import contextlib
import gc
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from catto_jax.experiments.table import figures, results
from catto_jax.experiments.table.models import model_source, named_models
from catto_jax.experiments.table.sets import about, question_sets
from catto_jax.experiments.table.settings import TableSettings
from catto_jax.inference.journal import Journal
from catto_jax.inference.loading import LanguageModel
from catto_jax.inference.sets import EvaluationSet
from catto_jax.inference.settings import ModelSettings
from catto_jax.reports.model_table import Result
from catto_jax.runtime import files, folders, hosts
from catto_jax.runtime.errors import OUT_OF_MEMORY, UserError

# Part of each cell's key. Raise it when the same model and set would give other predictions.
_CELL_VERSION = 2

_log = logging.getLogger(__name__)


def table(options: TableSettings) -> dict[str, Any]:
    """Of several processes, all ask the models. Only the leader has the files, and a result."""
    with hosts.sharing_errors():
        models, sets = named_models(options.models), question_sets(options)
    folder = files.local_path(options.output_dir)
    with hosts.held_by_leader(folders.claimed(options.output_dir, "table")):
        cells = {}
        for number, (name, source) in enumerate(models.items(), 1):
            _log.info("Model %d of %d: %s", number, len(models), name)
            cells[name] = _predict_all(source, sets, folder, options)
            gc.collect()  # Frees its weights before the next model's are read.
        if not hosts.is_leader():
            return {}
        _log.info("Measuring.")
        rows = figures.with_averages(_measure_all(cells, options), options.ks)
        summary = results.write_all(folder, rows, about(sets), options)
    if not summary["finished"]:
        first = next(iter(summary["failed"].items()))
        raise UserError(f"Every cell failed; {summary['results']} says why. {': '.join(first)}")
    return summary


def _predict_all(
    source: str, sets: Mapping[str, EvaluationSet], folder: Path, options: TableSettings
) -> dict[str, Path | str]:
    """By set, the file of the model's predictions, or why there is none."""
    with contextlib.ExitStack() as held:
        try:
            with hosts.sharing_errors():
                place = held.enter_context(model_source(source, folder))
                model = LanguageModel(options.part(ModelSettings, model=place))
                identity = _identity(model)
        except (UserError, RuntimeError, OSError) as error:
            return dict.fromkeys(sets, _reason(error, source))
        cells: dict[str, Path | str] = {}
        for name, each in sets.items():
            key = files.digest(_CELL_VERSION, identity, each.content_key)
            try:
                cells[name] = _predict(model, each, folder / "predictions" / f"{key}.jsonl")
            except (UserError, RuntimeError) as error:
                cells[name] = _reason(error, f"{source} on {name}")
        return cells


def _identity(model: LanguageModel) -> tuple[object, ...]:
    """All that its predictions depend on, and not its name."""
    return model.fingerprint, model.encoder.fingerprint, model.source.end_tokens, model.spec.dtype


def _predict(model: LanguageModel, questions: EvaluationSet, path: Path) -> Path:
    """The weights are read for the first cell that needs them."""
    # A journal is left where some request failed, and spares all the others.
    if hosts.on_leader(lambda: path.exists() and not Journal.beside(path).is_kept):
        _log.info("%s: reusing its predictions.", questions.name)
        return path
    _log.info("%s: asking its %d questions.", questions.name, len(questions.content.records))
    questions.predict(model, path)
    return path


def _reason(error: Exception, subject: str) -> str:
    """Raises what is no fault of the model or its files."""
    if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):
        raise error
    if jax.process_count() > 1 and not isinstance(error, hosts.SharedError):
        raise error  # The others may not have met it, and would wait for ever.
    reason = OUT_OF_MEMORY if isinstance(error, RuntimeError) else str(error)
    _log.warning("%s failed: %s", subject, reason)
    return reason


def _measure_all(
    cells: Mapping[str, Mapping[str, Path | str]], options: TableSettings
) -> dict[str, dict[str, Result]]:
    first = next(iter(cells.values()))

    def result(own: Mapping[str, Path | str], name: str) -> Result:
        if isinstance(path := own[name], str):
            return Result(error=path)
        baseline = None if own is first else first[name]
        return figures.measure(path, baseline if isinstance(baseline, Path) else None, options)

    return {model: {name: result(own, name) for name in own} for model, own in cells.items()}
