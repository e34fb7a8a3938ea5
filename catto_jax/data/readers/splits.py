"""Which of a folder's files a source means."""

import collections
import fnmatch
import logging
import re
from collections.abc import Collection
from pathlib import Path

from catto_jax.runtime.errors import UserError

# How lm-evaluation-harness names the log of one run of one task.
HARNESS_LOG = re.compile(r"samples_(?P<task>[^/\\]+?)_(?P<time>\d{4}-\d\d-\d\dT[\d.-]*\d)")

USUAL_SPLITS = {"train", "validation", "valid", "val", "dev", "eval", "test"}
_SHARD = re.compile(r"_(?:part_?|shard_?)?\d+(?:_of_\d+(?:_[0-9a-f]{8,})?)?$")

_log = logging.getLogger(__name__)


def files_in(folder: Path, split: str, suffixes: Collection[str]) -> list[Path]:
    """A folder's data files. Where they belong to several splits, one must be named."""
    found = files_of_split(folder, split, suffixes)
    if not split and not all(HARNESS_LOG.match(file.name) for file in found):
        words = {word for file in found for word in words_in(file)}
        if len(splits := sorted(words & USUAL_SPLITS)) > 1:
            raise UserError(
                f"{folder} holds several splits ({', '.join(splits)}). "
                f"Name one file, or one split, as in {folder}:{splits[-1]}."
            )
    if not found:
        raise UserError(f"{folder} has no {split or 'data'} files. Name a file.")
    _refuse_reruns(folder, found)
    if "*" not in split:
        _refuse_copies(folder, found, split)
    if len(found) > 1:
        shown = ", ".join(map(str, found[:5])) + (", ..." if len(found) > 5 else "")
        _log.info("%s: reading %d files (%s).", folder, len(found), shown)
    return [folder / file for file in found]


def files_of_split(folder: Path, split: str, suffixes: Collection[str]) -> list[Path]:
    """Relative to the folder; perhaps none. With no split, all of its data files."""
    found = [
        file.relative_to(folder)
        for file in sorted(folder.rglob("*"))
        if file.suffix.lower() in suffixes
    ]
    found = [file for file in found if not any(part.startswith(".") for part in file.parts)]
    # Beside its sample logs, lm-evaluation-harness leaves a summary that holds no rows.
    if any(file.name.startswith("samples_") for file in found):
        found = [file for file in found if not file.match("results_*.json")]
    return _of_split(folder, found, split) if split else found


def words_in(file: Path) -> list[str]:
    return re.findall("[a-z]+", str(file).lower())


def _of_split(folder: Path, files: list[Path], split: str) -> list[Path]:
    """Those named just so; or else those whose names end so; or else those that have its words."""
    if "*" in split:
        pattern = split.lower()
        return [f for f in files if any(fnmatch.filter([*map(str.lower, _parts(f))], pattern))]
    wanted = _name(split)
    number = r"" if wanted[-1:].isdigit() else r"\d*"  # train2 is part of train; r10 is not r1.
    for opening in ("", "(?:.*_)?"):
        named = re.compile(f"{opening}{re.escape(wanted)}{number}")
        if found := [file for file in files if any(map(named.fullmatch, _names(file)))]:
            return found

    paths = {file: _name(str(file.with_suffix(""))) for file in files}
    found = [file for file, path in paths.items() if f"_{wanted}_" in f"_{path}_"]
    kinds = {
        name[f"_{name}_".index(f"_{wanted}_") :]
        for file in found
        for name in (_SHARD.sub("", _name(part)) for part in _parts(file))
        if f"_{wanted}_" in f"_{name}_" and not HARNESS_LOG.match(file.name)
    }
    if len(kinds) > 1:
        raise UserError(
            f"{folder} has no split {split!r}, but has {', '.join(sorted(kinds))[:300]}. Name one, "
            f"as in {folder}:{min(kinds)}, or take them all with '{folder}:*{split}*'."
        )
    words = set(wanted.split("_"))
    return found or [file for file, path in paths.items() if words <= set(path.split("_"))]


def _parts(file: Path) -> tuple[str, ...]:
    return (*file.parent.parts, file.stem)


def _name(text: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", text.lower()))


def _names(file: Path) -> set[str]:
    """Of the file and its folders, with and without a shard's number or a log's time."""
    names = set(map(_name, _parts(file)))
    if log := HARNESS_LOG.match(file.name):
        return names | {_name(log["task"])}
    return names | {_SHARD.sub("", name) for name in names}


def _refuse_copies(folder: Path, files: list[Path], split: str) -> None:
    """Beside train.jsonl, train.csv and train_100.jsonl are more likely copies than shards."""
    whole = {(file.parent, _name(file.stem)): file for file in files}
    for file in files:
        other = whole.get((file.parent, _SHARD.sub("", _name(file.stem))), file)
        if other != file:
            raise UserError(
                f"{folder} has both {other} and {file}, and one may repeat the other's rows. Name "
                f"one file, or read them all with '{folder}:*{split and f'{split}*'}'."
            )


def _refuse_reruns(folder: Path, files: list[Path]) -> None:
    times = collections.defaultdict(list)
    for file in files:
        if log := HARNESS_LOG.match(file.name):
            times[log["task"]].append(log["time"])
    for task, runs in times.items():
        if len(runs) > 1:
            raise UserError(
                f"{folder} holds {len(runs)} runs of the task {task} "
                f"({', '.join(sorted(runs))[:300]}). Name one file, or pick one run by its time "
                f"stamp, as in {folder}:{max(runs)}."
            )
