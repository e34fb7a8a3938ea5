"""Options to and from absl flags."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from absl import flags

from catto_jax.options.base import Options, flag_fields, nearest
from catto_jax.options.ready_made import with_ready_made_flags
from catto_jax.options.training import term_weights
from catto_jax.runtime import files
from catto_jax.runtime.errors import UserError

T = TypeVar("T", bound=Options)

MAX_BYTES = 2**20

_DEFINE = {
    bool: flags.DEFINE_boolean,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
    tuple: flags.DEFINE_multi_string,
}


def parse(kind: type[T], argv: Sequence[str]) -> T:
    """Reads flags and `--flagfile`s in order; a later value replaces an earlier one."""
    settings = with_ready_made_flags(kind, given([kind], argv))
    for field in flag_fields(kind):
        if field.metadata["required"] and not settings.get(field.name, field.default):
            raise UserError(f"--{field.name} is required. {field.metadata['help']}")
    return kind(**settings)


def given(kinds: Sequence[type[Options]], argv: Sequence[str]) -> dict[str, Any]:
    """The values of those flags of any of these commands that the arguments set."""
    values, arguments = flags.FlagValues(), list(_expand(argv, ()))
    fields = {field.name: field for kind in kinds for field in flag_fields(kind)}
    for field in fields.values():
        define = _DEFINE[type(field.default)]
        define(field.name, field.default, field.metadata["help"], flag_values=values)  # type: ignore[operator]
    weights = _term_weight_flags(arguments, values)
    for name in weights:
        flags.DEFINE_float(name, None, "A term's weight.", flag_values=values)
    try:
        _, *extra = values(["catto", *arguments])
    except flags.UnrecognizedFlagError as error:
        raise unknown_flag(error.flagname, values) from None
    except flags.Error as error:
        raise UserError(f"{error}. --help shows what each flag takes.") from None
    if extra:
        raise UserError(f"Unexpected argument {extra[0]!r}. Write each setting as --name=value.")

    parsed = values.flag_values_dict()
    settings = {name: parsed[name] for name in fields if values[name].present}
    for name, value in settings.items():
        if fields[name].metadata["one_of"]:
            settings[name] = value.lower()
        elif isinstance(fields[name].default, tuple):
            settings[name] = join_lists(value, fields[name].metadata["with_commas"])
    if weights:
        settings["term_weights"] = term_weights({name: parsed[name] for name in weights})
    return settings


def unknown_flag(name: str, known: Iterable[str]) -> UserError:
    hint = (
        f"Did you mean --{near}?" if (near := nearest(name, known)) else "--help lists the flags."
    )
    return UserError(f"Unknown flag --{name}. {hint}")


def _term_weight_flags(arguments: Sequence[str], values: flags.FlagValues) -> set[str]:
    """With `--terms`, any `--NAME_weight`. The names are checked when that file is run."""
    if "terms" not in values or not any(re.fullmatch("--?terms(=.+)?", a) for a in arguments):
        return set()
    named = (re.match(r"--?(\w+_weight)(=|$)", argument) for argument in arguments)
    return {match[1] for match in named if match and match[1] not in values}


def as_arguments(options: Options) -> list[str]:
    """The flags that `parse` reads back to the same options."""
    repeated = {field.name for field in flag_fields(options) if field.metadata["with_commas"]}
    return [
        f"--{name}={as_text(each)}"
        for name, value in options.flags().items()
        for each in (value if name in repeated else [value])
    ]


def as_text(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(item.replace(",", r"\,") for item in value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def render(options: Options) -> str:
    """Those flags as a file."""
    return _as_file(as_arguments(options))


def render_flags(values: Mapping[str, Any]) -> str:
    return _as_file(f"--{name}={as_text(value)}" for name, value in values.items())


def _as_file(arguments: Iterable[str]) -> str:
    lines = []
    for flag in arguments:
        name, _, text = flag.replace("\n", r"\n").partition("=")
        quoted = text != text.strip() or _unquote(text) != text
        lines.append(f'{name}="{text}"\n' if quoted else f"{name}={text}\n")
    return "".join(lines)


def describe(kind: type[Options]) -> str:
    """The flags as `--help` shows them, the required ones first."""
    entries = []
    for field in sorted(flag_fields(kind), key=lambda field: not field.metadata["required"]):
        rules, default = field.metadata, field.default
        default = ",".join(default) if isinstance(default, tuple) else default
        need = "  (required)" if rules["required"] and not default else ""
        among = f" One of: {', '.join(rules['one_of'])}." if rules["one_of"] else ""
        entries.append(f"  --{field.name}={default}{need}\n      {rules['help']}{among}")
    return "\n".join([*entries, "  --flagfile=\n      A file of flags, one a line."])


def join_lists(values: Sequence[str], with_commas: bool) -> tuple[str, ...]:
    r"""A repeated list flag adds to the list, and an empty value clears it. `\,` is a comma."""
    items: list[str] = []
    for value in values:
        parts = [part.replace(r"\,", ",") for part in re.split(r"(?<!\\),", value)]
        items = items + ([value] if with_commas else parts) if value else []
    return tuple(dict.fromkeys(filter(None, map(str.strip, items))))


def _expand(argv: Sequence[str], opened: tuple[Path, ...]) -> Iterator[str]:
    """Replaces each `--flagfile` with its lines. absl's reader stumbles on a byte-order mark."""
    arguments = iter(argv)
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            yield argument
            continue
        path = files.local_path(value if equals else next(arguments, "")).resolve()
        if not path.is_file() or path in opened:
            fault = "includes itself" if path in opened else "is not a file"
            raise UserError(f"--flagfile: {path} {fault}. Check the path.")
        yield from _expand(list(_flags_in(path)), (*opened, path))


def _flags_in(path: Path) -> Iterator[str]:
    for number, line in enumerate(map(str.strip, files.read_text(path, MAX_BYTES).split("\n")), 1):
        if not line or line.startswith(("#", "//")):
            continue
        if not (match := re.fullmatch(r"(--?[\w-]+)(?:(?:\s*=\s*|\s+)(.*))?", line)):
            raise UserError(
                f"{path}, line {number}: not a flag. Write --name=value, or # a comment."
            )
        yield match[1].lower() + ("" if match[2] is None else f"={_unquote(match[2])}")


def _unquote(value: str) -> str:
    """Without the quotes, the comment and the closing backslash that a shell would have removed."""
    value = re.sub(r"\s\\\Z", "", value).rstrip()
    if quoted := re.fullmatch(r"""(["'])(.*)\1(?:\s+#\s.*)?""", value):
        return quoted[2]
    return re.sub(r"\s#\s.*", "", value).rstrip()
