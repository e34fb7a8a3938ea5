"""What a sweep's report says: a table for each set, and its figures against each swept flag."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from catto_jax.reports import plots
from catto_jax.reports.sections import Block, Section, term_headings
from catto_jax.reports.tables import Cells

SPREAD_NOTE = "Mean ± sample standard deviation over the seeds that finished."

_PLOTTED = {"ece": "ECE", "accuracy": "Accuracy", "brier": "Brier"}
_COLUMNS = {
    "accuracy": "Accuracy",
    "mean_confidence": "Mean confidence",
    "ece": "ECE",
    "brier": "Brier",
    "scaled_ece": "ECE, scaled",
    "scaled_brier": "Brier, scaled",
    "confidence_at_4": "Confidence@4",
    "rewards/accuracies": "Preference accuracy",
    "loss": "Loss",
}
_PREFERENCE = "rewards/accuracies"
_OF_PAIRS = " (pairs: accuracy, confidence, ECE and Brier are those of the chosen tokens)"
_NO_SET = "The last update"


class Setting(NamedTuple):
    """The runs that differ only in their seeds."""

    flags: dict[str, Any]
    statuses: collections.Counter[str]
    figures: dict[str, tuple[float, float | None]]  # The mean, and the spread of several seeds.

    def row(self) -> dict[str, Any]:
        counts = {status: self.statuses[status] for status in ("finished", "failed", "pending")}
        figures = {
            name + suffix: value
            for name, both in self.figures.items()
            for suffix, value in zip(("", "_sd"), both, strict=True)
        }
        return self.flags | counts | figures


def by_set(settings: Sequence[Setting]) -> dict[str, Cells]:
    return {title: _cells(settings, prefix) for title, prefix in _prefixes(settings).items()}


def sections(settings: Sequence[Setting], figures: Path) -> list[Section]:
    """Also saves each figure in the folder `figures`."""

    def blocks(title: str, prefix: str) -> Iterator[Block]:
        yield _cells(settings, prefix)
        yield SPREAD_NOTE
        for flag in settings[0].flags:
            if figure := _against(settings, flag, prefix):
                plots.save(figure, figures / f"{prefix.replace('/', '_').replace('.', '_')}{flag}")
                yield {f"{title}, against {flag}": figure}

    return [(title, list(blocks(title, prefix))) for title, prefix in _prefixes(settings).items()]


def _prefixes(settings: Sequence[Setting]) -> dict[str, str]:
    names = dict.fromkeys(key.split("/")[0] for s in settings for key in s.figures if "/" in key)
    titles = {name + _OF_PAIRS if _terms(settings, f"{name}/") else name: name for name in names}
    return {title: f"{name}/" for title, name in titles.items()} or {_NO_SET: ""}


def _terms(settings: Sequence[Setting], prefix: str) -> dict[str, str]:
    """The headings of the terms that any setting ran."""
    keys = (key for each in settings for key in each.figures if key.startswith(prefix))
    own = (key.removeprefix(prefix) for key in keys)
    return term_headings(key for key in own if "/" not in key)


def _cells(settings: Sequence[Setting], prefix: str) -> Cells:
    headings = _COLUMNS | _terms(settings, prefix)
    shown = [key for key in headings if any(prefix + key in each.figures for each in settings)]

    def figure(setting: Setting, key: str) -> str:
        if prefix + key not in setting.figures:
            return ""
        mean, spread = setting.figures[prefix + key]
        return f"{mean:.3f}" + ("" if spread is None else f" ± {spread:.3f}")

    def row(setting: Setting) -> list[str]:
        runs = ", ".join(
            f"{n} {status}".removesuffix(" finished") for status, n in setting.statuses.items()
        )
        return [*map(str, setting.flags.values()), runs, *(figure(setting, key) for key in shown)]

    header = [*settings[0].flags, "Runs", *(headings[key] for key in shown)]
    return Cells(header, list(map(row, settings)), len(header) - len(shown))


def _against(settings: Sequence[Setting], flag: str, prefix: str) -> Figure | None:
    """A line for each combination of the other flags, if the flag takes several values."""
    shown: Mapping[str, str] = _PLOTTED if prefix else _terms(settings, "") | {"loss": "Loss"}
    shown = {_PREFERENCE: _COLUMNS[_PREFERENCE], **shown}
    finished = [each for each in settings if each.figures]
    shown = {k: v for k, v in shown.items() if all(prefix + k in s.figures for s in finished)}
    done = finished if shown else []
    varied = [name for name in settings[0].flags if len({s.flags[name] for s in done}) > 1]
    if flag not in varied:
        return None
    lines = collections.defaultdict(list)
    for each in done:
        label = ", ".join(f"{name}={each.flags[name]}" for name in varied if name != flag)
        lines[label].append((each.flags[flag], [each.figures[prefix + key] for key in shown]))
    return plots.against_flag(lines, flag, list(shown.values()))
