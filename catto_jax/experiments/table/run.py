"""`table`: every set is checked first, and a model that fails does not stop the rest."""

import contextlib
import gc
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from catto_jax.data.readers.storage import InMemory, Source
from catto_jax.experiments.failures import reason_of
from catto_jax.experiments.table import results
from catto_jax.experiments.table.averages import Averages
from catto_jax.experiments.table.models import model_source, named_models
from catto_jax.experiments.table.sets import notes_on, question_sets
from catto_jax.experiments.table.settings import TableSettings
from catto_jax.inference.language_model import LanguageModel
from catto_jax.inference.load import local_model
from catto_jax.inference.sets import EvaluationSet
from catto_jax.inference.settings import ModelSettings
from catto_jax.reports import comparison
from catto_jax.reports.comparison import Comparison
from catto_jax.reports.measures import measure
from catto_jax.runtime import files, flag_files, folders, hosts
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.progress import bar
from catto_jax.runtime.settings import takes
from catto_jax.store import Store, key_of

# Part of each cell's key. Raise it when the same model and set would give other predictions.
_CELL_VERSION = 2

_log = logging.getLogger(__name__)


class _Answers(NamedTuple):
    """One model's to one set, or why there are none."""

    predictions: Source = ""
    error: str | None = None


@takes(TableSettings)
def table(settings: TableSettings) -> Comparison:
    """Measures every model on every set of questions, with paired differences from a baseline.

    `models` is a dict by name of loaded models, runs, Hub names or folders. `eval_data` is as for
    `train`. With `output_dir` the predictions and the results are stored there, and a later call
    asks only for the cells whose model or set is new.

    Returns:
        A `.frame` of models by sets, its tables as `.markdown` and `.latex`, and `.plot()`.
    """
    with hosts.sharing_errors():
        models = named_models(settings.models)
        if (baseline := settings.baseline or next(iter(models))) not in models:
            raise UserError(f"`baseline={baseline!r}` must be one of {', '.join(models)}.")
        sets = question_sets(settings)
    folder = files.local_path(settings.output_dir) if settings.output_dir else None
    with contextlib.ExitStack() as held:
        if folder:
            held.enter_context(hosts.held_by_leader(folders.claimed(str(folder), "table")))
        answers, shown = {}, held.enter_context(bar("Table", len(models), unit="model"))
        for number, (name, model) in enumerate(models.items(), 1):
            _log.info("Model %d of %d: %s", number, len(models), name)
            answers[name] = _ask_all(model, sets, folder, settings)
            gc.collect()  # Frees its weights before the next model's are read.
            shown.update()
        _log.info("Measuring.")
        cells = hosts.on_leader(lambda: _measure_all(answers, baseline, settings))
        failed = {f"{c['name']} on {c['set']}": c["error"] for c in cells if c["error"]}
        summary = comparison.paths_in(folder) | {
            "finished": len(cells) - len(failed),
            "failed": failed,
        }
        averages = Averages(frame := comparison.frame_of(cells), settings.ks)
        result = results.compared(frame, averages, baseline, notes_on(sets), summary)
        if folder:
            flag_file = flag_files.render(settings)
            hosts.on_leader(lambda: results.write(result, cells, averages, folder, flag_file))
    if len(failed) == len(cells):
        raise UserError(f"Every cell failed. {': '.join(next(iter(failed.items())))}")
    return result


def _ask_all(
    given: LanguageModel | str,
    sets: Mapping[str, EvaluationSet],
    folder: Path | None,
    settings: TableSettings,
) -> dict[str, _Answers]:
    with contextlib.ExitStack() as held:
        try:
            with hosts.sharing_errors():
                source = held.enter_context(model_source(given, folder))
                model = local_model(settings.part(ModelSettings, model=source)).open()
                _ = folder and model.content_key
        except (UserError, RuntimeError, OSError) as error:
            return dict.fromkeys(sets, _Answers(error=reason_of(error, str(given))))
        found = {}
        for name, questions in sets.items():
            try:
                found[name] = _Answers(_predictions(model, questions, folder))
            except (UserError, RuntimeError) as error:
                found[name] = _Answers(error=reason_of(error, f"{given} on {name}"))
        return found


def _predictions(model: LanguageModel, questions: EvaluationSet, folder: Path | None) -> Source:
    """The weights are read for the first cell that needs them.

    The store has the hash of each file that is complete, so a file that changed is made again.
    """
    if not folder:
        return InMemory(questions.name, questions.predict(model))
    key = key_of("cell", _CELL_VERSION, model, questions)
    store, path = Store(folder) / "cells", folder / "predictions" / f"{key}.jsonl"
    if store.get(key) == hosts.on_leader(lambda: path.exists() and files.sha256(path)):
        _log.info("%s: reusing its predictions.", questions.name)
        return str(path)
    _log.info("%s: asking its %d questions.", questions.name, len(questions.content.records))
    questions.predict(model, path)
    if not Store.beside(path).get_many():  # Where a request failed, all the others are kept there.
        store.put(key, hosts.on_leader(lambda: files.sha256(path)))
    return str(path)


def _measure_all(
    answers: Mapping[str, Mapping[str, _Answers]], baseline: str, settings: TableSettings
) -> list[dict[str, Any]]:
    how = {"bins": settings.bins, "resamples": settings.resamples, "seed": settings.seed}

    def cell(model: str, name: str) -> dict[str, Any]:
        predictions, error = answers[model][name]
        named = {"name": model, "set": name, "status": "failed" if error else "finished"}
        if error:
            return named | {"skipped": None, "predictions": None, "error": error}
        theirs = "" if model == baseline else answers[baseline][name].predictions
        figures, even, reliability = measure(predictions, theirs, settings.ks, **how)
        figures |= {f"even_{k}": v for k, v in even.items() if not k.startswith("confidence_at")}
        file = f"predictions/{Path(predictions).name}" if isinstance(predictions, str) else None
        return named | figures | {"reliability": reliability, "predictions": file, "error": None}

    return [cell(model, name) for model, own in answers.items() for name in own]
