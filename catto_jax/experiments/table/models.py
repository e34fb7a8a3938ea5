"""The table's rows: from `models` to names, and from a run's folder to its model."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax

from catto_jax.experiments.table.settings import NamedModel
from catto_jax.inference.language_model import LanguageModel
from catto_jax.models.hub import HUB
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError
from catto_jax.training.export import export
from catto_jax.training.folder import RunFolder
from catto_jax.training.probe import lacks_temperature
from catto_jax.training.settings import ExportSettings

_MOST_COMMAS = 50  # In one folder's name.


def named_models(given: Sequence[str | NamedModel]) -> dict[str, LanguageModel | str]:
    """`models` by name. One that is given no name takes its folder's."""
    models: dict[str, LanguageModel | str] = {}
    for entry in (
        x for each in given for x in (_entries(each) if isinstance(each, str) else [each])
    ):
        name, source = (
            _name_and_source(entry) if isinstance(entry, str) else (entry.name, entry.model)
        )
        if not name or not source:
            raise UserError(f"`models`: cannot read {str(entry)[:80]!r}. Write NAME=MODEL.")
        if models.setdefault(name, source) != source:
            raise UserError(f"`models` has two models called {name!r}. Write NAME=MODEL for each.")
    if not models:
        raise UserError("`models` names no model. Write it as 'NAME=MODEL,NAME=MODEL'.")
    return models


@contextlib.contextmanager
def model_source(
    source: LanguageModel | str, scratch: Path | None
) -> Iterator[LanguageModel | str]:
    """What `model` takes. A run that saved no model is exported to `scratch` for the while."""
    is_place = isinstance(source, str) and not source.startswith(HUB)
    if not is_place or not (files.shared_path(str(source)) / "run.json").exists():
        yield source
        return
    folder = RunFolder(str(source))
    record, saved = folder.record(), folder.saved_step
    exported = record and record.settings.save_model and folder.model.exists()
    if exported and (folder.report.exists() or not saved):  # The report is written last.
        yield str(folder.model)
        return
    is_trained = record and saved == record.settings.max_steps
    if not record or not is_trained or lacks_temperature(folder, record.settings):
        raise UserError(
            f"{source} is a run that has not finished, or that kept neither its model nor its last "
            "checkpoint. Finish it, or name a folder from `catto export`."
        )
    if jax.process_count() > 1:
        raise UserError(f"{source} saved no model. Name a folder from `catto export`.")
    with tempfile.TemporaryDirectory(".partial", ".model.", scratch) as temporary:
        output = str(Path(temporary, "model"))
        export(ExportSettings(run_dir=str(source), output=output))
        yield output


def _entries(text: str) -> Iterator[str]:
    """Split at commas, except those in a folder's name, as in a sweep's `beta=0.1,seed=0`."""
    pieces = text.split(",")
    while pieces:
        counts = range(min(len(pieces), _MOST_COMMAS), 1, -1)
        count = next(
            (n for n in counts if _is_folder(_name_and_source(",".join(pieces[:n]))[1])), 1
        )
        if entry := ",".join(pieces[:count]).strip():
            yield entry
        del pieces[:count]


def _name_and_source(entry: str) -> tuple[str, str]:
    entry = entry.strip()
    if (named := re.fullmatch(r"([^=/,]*)=(.*)", entry)) and not _is_folder(entry):
        return named[1].strip(), named[2].strip()
    path = Path(os.path.abspath(entry))
    return (path.parent if path.name == "model" else path).name, entry


def _is_folder(name: str) -> bool:
    return os.path.isdir(os.path.expanduser(name))  # Unlike Path's, false for a name too long.
