"""What a sweep's report says: for each set, its settings beside the starting model and a guess."""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from catto_jax.reports import overlays, plots
from catto_jax.reports.expected import EVEN, EVEN_NOTE
from catto_jax.reports.sections import Block, Section, term_headings
from catto_jax.reports.seeds import Figures, Setting
from catto_jax.reports.tables import Cell, Cells, number

START = "Starting model"

_PREFERENCE = "rewards/accuracies"
_COUNTS = {
    "pairs": "Pairs",
    "n": "n",
    "skipped": "Skipped",
    "unread": "Replies with no answer",
    "cut": "Replies cut short",
}
_COLUMNS = {
    "accuracy": "Accuracy",
    "mean_confidence": "Mean confidence",
    "ece": "ECE",
    "ece_noise_floor": "ECE's noise floor",
    "brier": "Brier",
    "scaled_ece": "ECE after scaling",
    "scaled_brier": "Brier after scaling",
    "confidence_at_4": "Confidence@4",
    _PREFERENCE: "Preference accuracy",
    "loss": "Loss",
}
_PLOTTED = (_PREFERENCE, "ece", "accuracy", "brier")
_AXES = {"beta": "β", "calibration_weight": "Calibration weight λ", "flagfile": "Flag file"}
_ROUNDING = 5e-4  # Of a figure in a table.
_NO_SET = "The last update"
_SPREAD_NOTE = "Mean ± sample standard deviation over the seeds that finished."
_PAIRS_NOTE = (
    "This set holds pairs. Accuracy, confidence, ECE and Brier are those of the next-token "
    "predictions on the chosen responses, and n counts their tokens."
)


class _Baseline(NamedTuple):
    """The starting model, or even guessing, of some settings on one set."""

    label: str
    figures: Figures
    settings: list[Setting]


def by_set(settings: Sequence[Setting]) -> dict[str, Cells]:
    return {title: _cells(settings, prefix) for title, prefix in _prefixes(settings).items()}


def sections(settings: Sequence[Setting], folder: Path) -> list[Section]:
    """Also saves each figure in the folder."""

    def saved(caption: str, figure: Figure, name: str) -> dict[str, Figure]:
        plots.save(figure, folder / name.replace("/", "_").replace(".", "_"))
        return {caption: figure}

    def blocks(title: str, prefix: str) -> Iterator[Block]:
        yield _cells(settings, prefix)
        for flag in _varied([each for each in settings if each.figures]):
            if figure := _against(settings, flag, prefix):
                yield saved(f"{title}, against {flag}", figure, prefix + flag)
        if figure := _reliability(settings, title, prefix):
            yield saved("Reliability", figure, f"{prefix}reliability")
            yield f"{overlays.DOTS} A setting's seeds are pooled."

    found = [(title, [*blocks(title, prefix)]) for title, prefix in _prefixes(settings).items()]
    if curves := _training_curves(settings):
        note = "Each line is a setting's mean over its seeds. Terms are shown before their weights."
        found.append(("Training", [saved("Training curves", curves, "training"), note]))
    return found


def _prefixes(settings: Sequence[Setting]) -> dict[str, str]:
    names = dict.fromkeys(key.split("/")[0] for s in settings for key in s.figures if "/" in key)
    return {name: f"{name}/" for name in names} or {_NO_SET: ""}


def _of_set(figures: Figures, prefix: str) -> Figures:
    return {key.removeprefix(prefix): v for key, v in figures.items() if key.startswith(prefix)}


def _terms(settings: Sequence[Setting], prefix: str) -> dict[str, str]:
    """The headings of the terms that any setting ran."""
    return term_headings(key for each in settings for key in _of_set(each.figures, prefix))


def _varied(settings: Sequence[Setting]) -> list[str]:
    flags = settings[0].flags if settings else {}
    return [name for name in flags if len({each.flags[name] for each in settings}) > 1]


def _label(setting: Setting, flags: Sequence[str]) -> str:
    return ", ".join(f"{name}={setting.flags[name]}" for name in flags)


def _baselines(settings: Sequence[Setting], prefix: str, kind: str) -> list[_Baseline]:
    """One, unless a swept flag changes it, as another model or wording does."""
    found: list[_Baseline] = []
    for setting in settings:
        if figures := _of_set(setting.start if kind == START else setting.even, prefix):
            same = next((each for each in found if _agree(each.figures, figures)), None)
            if not same:
                found.append(same := _Baseline(kind, figures, []))
            same.settings.append(setting)
    if len(found) < 2:
        return found
    differing = _varied([each.settings[0] for each in found])
    deciding = [name for name in differing if not any(name in _varied(b.settings) for b in found)]
    return [
        each._replace(label=f"{kind} ({_label(each.settings[0], deciding or differing)})")
        for each in found
    ]


def _agree(a: Figures, b: Figures) -> bool:
    """To within the rounding that another packing of the rows brings."""
    return all(math.isclose(a[key][0], b[key][0], abs_tol=_ROUNDING) for key in a.keys() & b.keys())


def _cells(settings: Sequence[Setting], prefix: str) -> Cells:
    own = [_of_set(each.figures, prefix) for each in settings]
    starts = _baselines(settings, prefix, START)
    baselines = [*starts, *_baselines(settings, prefix, EVEN)]
    headings = _COUNTS | _COLUMNS | _terms(settings, prefix)
    shown = [key for key in headings if any(key in each for each in own)]

    def cell(figures: Figures, key: str, is_baseline: bool = False) -> str:
        if key not in figures:
            return ""
        mean, spread = figures[key]
        if key in _COUNTS:
            return f"{mean:,.0f}"
        if spread is None or (is_baseline and spread < _ROUNDING):
            return number(mean)
        return f"{number(mean)} ± {spread:.3f}"

    flags = [*settings[0].flags] or ["Model"]
    rows: list[list[str | Cell]] = [
        [
            each.label,
            *[""] * len(flags),
            *(cell(each.figures, key, is_baseline=True) for key in shown),
        ]
        for each in baselines
    ]
    for setting, figures in zip(settings, own, strict=True):
        runs = (f"{n} {status}".removesuffix(" finished") for status, n in setting.statuses.items())
        values = [*map(str, setting.flags.values())] or ["Trained"]
        rows.append([*values, ", ".join(runs), *(cell(figures, key) for key in shown)])
    header = [*flags, "Runs", *(headings[key] for key in shown)]
    note = " ".join(_notes(settings, prefix, starts))
    return Cells(header, rows, len(flags) + 1, note, rules=[len(baselines)] if baselines else ())


def _notes(settings: Sequence[Setting], prefix: str, starts: Sequence[_Baseline]) -> Iterator[str]:
    for start in starts:
        errors = [each.figures[f"{prefix}ece"][0] for each in start.settings]
        if min(errors) >= start.figures["ece"][0]:
            yield f"No setting has a lower ECE than the s{start.label[1:]}."
    if prefix and not starts:
        yield "The starting model's figures are unknown, since the runs' folders are gone."
    if prefix and _terms(settings, prefix):
        yield _PAIRS_NOTE
    elif any(_of_set(each.even, prefix) for each in settings):
        yield EVEN_NOTE
    if any(f"{prefix}scaled_ece" in each.figures for each in settings):
        yield "Scaling is by a temperature, fitted for each model on another set."
    yield _SPREAD_NOTE


def _against(settings: Sequence[Setting], flag: str, prefix: str) -> Figure | None:
    """A line for each combination of the other flags."""
    finished = [each for each in settings if _of_set(each.figures, prefix)]
    if flag not in (varied := _varied(finished)):
        return None
    headings: Mapping[str, str] = _terms(settings, "") | {"loss": "Loss"}
    if prefix:
        headings = {key: _COLUMNS[key] for key in _PLOTTED}
    baselines = [_baselines(settings, prefix, kind) for kind in (START, EVEN)]
    panels = {}
    for key, heading in headings.items():
        lines = collections.defaultdict[str, dict[object, overlays.Estimate]](dict)
        for each in finished:
            if estimate := each.figures.get(prefix + key):
                label = _label(each, [name for name in varied if name != flag])
                lines[label or "Trained"][each.flags[flag]] = estimate
        levels = ({b.label: b.figures[key][0] for b in of if key in b.figures} for of in baselines)
        if lines:
            panels[heading] = overlays.Panel(lines, *levels)
    axis = _AXES.get(flag, flag.replace("_", " ").capitalize())
    return overlays.against_flag(panels, axis) if panels else None


def _reliability(settings: Sequence[Setting], name: str, prefix: str) -> Figure | None:
    drawn = [each for each in settings if prefix and name in each.reliability]
    varied = _varied([each for each in settings if each.figures])
    lines = {_label(each, varied) or "Trained": each.reliability[name] for each in drawn}
    starts = _baselines(settings, prefix, START) if lines else []
    before = {each.label: each.settings[0].start_reliability[name] for each in starts}
    return overlays.reliability({name: lines}, before) if lines else None


def _training_curves(settings: Sequence[Setting]) -> Figure | None:
    drawn = [each for each in settings if each.curves]
    varied = _varied([each for each in settings if each.figures])
    headings = {"loss": "Loss"} | term_headings(key for each in drawn for key in each.curves)
    headings |= {"rewards/margins": "Reward margin", _PREFERENCE: "Preference accuracy"}
    panels = {
        heading: {_label(s, varied) or "Trained": s.curves[key] for s in drawn if key in s.curves}
        for key, heading in headings.items()
    }
    return overlays.curves({name: v for name, v in panels.items() if v}) if drawn else None
