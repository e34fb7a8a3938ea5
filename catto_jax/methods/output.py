"""What a method leaves in its folder. Without one, nothing is written and no figure is drawn."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from catto_jax.inference.settings import HostedSettings
from catto_jax.reports import page
from catto_jax.reports.sections import Section
from catto_jax.runtime import files, flag_files, folders
from catto_jax.runtime.settings import Settings

_log = logging.getLogger(__name__)


def output_folder(output_dir: str, method: str) -> contextlib.AbstractContextManager[Path | None]:
    return folders.claimed(output_dir, method) if output_dir else contextlib.nullcontext()


def warn(warnings: Iterable[str]) -> list[str]:
    """Logs them at once, and returns them for the summary and the report."""
    for warning in (listed := [*warnings]):
        _log.warning("Warning: %s", warning)
    return listed


def save(folder: Path | None, results: Mapping[str, Any]) -> None:
    """By file name: lines, a dict, or what has a `.save`. None deletes an earlier call's file."""
    if not folder:
        return
    for name, result in results.items():
        if result is None:
            files.remove(folder / name)
        elif isinstance(result, list):
            files.write_jsonl(folder / name, result)
        elif isinstance(result, dict):
            files.write_json(folder / name, {"format_version": 1} | result)
        else:
            result.save(folder / name)


def report(
    folder: Path | None,
    settings: Settings,
    title: str,
    notes: Sequence[str],
    sections: Iterable[Section],
) -> str | None:
    """Returns its path. It never shows an endpoint's address."""
    if not folder:
        return None
    if isinstance(settings, HostedSettings):
        settings = dataclasses.replace(settings, base_url="")
    path, flags = folder / "report.html", flag_files.render(settings)
    page.write_report(path, title=title, notes=notes, sections=[*sections], flags=flags)
    return str(path)
