"""Flag files: the format in which users, runs and reports keep settings, one on each line."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.settings import Setting, Settings, declared, split_list, unknown_keyword

MAX_BYTES = 2**20
INCLUDE = "flagfile"  # The line that names a further file.

_DASHES = "--"
_TRUTH = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}

Entry = tuple[str, str | None]  # A name, and its value unless it stands alone.


def entries(name: str, opened: tuple[Path, ...] = ()) -> Iterator[Entry]:
    """In order, with those of the files that it includes. A file may be as a shell had it."""
    path = files.local_path(name).resolve()
    if not path.is_file() or path in opened:
        fault = "includes itself" if path in opened else "is not a file"
        raise UserError(f"`{INCLUDE}`: {path} {fault}. Check the path.")
    for number, line in enumerate(map(str.strip, files.read_text(path, MAX_BYTES).split("\n")), 1):
        if not line or line.startswith(("#", "//")):
            continue
        if not (match := re.fullmatch(r"--?([\w-]+)(?:(?:\s*=\s*|\s+)(.*))?", line)):
            raise UserError(
                f"{path}, line {number}: not a flag. Write {_DASHES}name=value, or # a comment."
            )
        key, value = match[1].lower(), None if match[2] is None else _unquote(match[2])
        if key == INCLUDE:
            yield from entries(value or "", (*opened, path))
        else:
            yield key, value


def keywords(given: Iterable[Entry], kinds: Sequence[type[Settings]]) -> dict[str, Any]:
    """The entries' values. A later one replaces an earlier one, but adds to a list.

    A class with `terms` also takes numbers under other names, which it checks against its terms.
    """
    known = {name: each for kind in kinds for name, each in declared(kind).items()}
    found: dict[str, Any] = {}
    lists: dict[str, list[str]] = {}
    for name, text in given:
        negated = known.get(name[2:]) if name.startswith("no") and text is None else None
        if negated and isinstance(negated.default, bool):
            name, text = negated.name, "false"
        if name not in known:
            try:
                found[name] = float(str(text) if "terms" in known else "")
            except ValueError:
                raise unknown_keyword(name, known) from None
        elif isinstance(known[name].default, tuple) and text is not None:
            lists.setdefault(name, []).append(text)
            found[name] = split_list(lists[name], known[name].rules.with_commas)
        else:
            found[name] = _parse(known[name], text)
    return found


def _parse(setting: Setting, text: str | None) -> Any:
    kind = type(setting.default)
    if text is None and kind is not bool:
        raise UserError(f"`{setting.name}` needs a value. {setting.rules.help}")
    try:
        return _TRUTH[(text or "true" * (text is None)).lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise UserError(f"`{setting.name}={text!r}` is not allowed: it must be {wanted}.") from None


def as_text(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(item.replace(",", r"\,") for item in value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def render(settings: Settings) -> str:
    """The file that is read back to the same settings."""
    repeated = {name for name, each in declared(type(settings)).items() if each.rules.with_commas}
    return render_values(
        (name, each)
        for name, value in settings.recorded().items()
        for each in (value if name in repeated else [value])
    )


def render_values(values: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> str:
    lines = []
    for name, value in values.items() if isinstance(values, Mapping) else values:
        text = as_text(value).replace("\n", r"\n")
        quote = '"' if text != text.strip() or _unquote(text) != text else ""
        lines.append(f"{_DASHES}{name}={quote}{text}{quote}\n")
    return "".join(lines)


def _unquote(value: str) -> str:
    """Without the quotes, the comment and the closing backslash that a shell would have removed."""
    value = re.sub(r"\s\\\Z", "", value).rstrip()
    if quoted := re.fullmatch(r"""(["'])(.*)\1(?:\s+#\s.*)?""", value):
        return quoted[2]
    return re.sub(r"\s#\s.*", "", value).rstrip()
