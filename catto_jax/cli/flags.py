"""Settings as absl flags: reading them, their help, and their names in messages."""

import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from absl import flags

from catto_jax.cli.commands import COMMANDS, Command, Keywords
from catto_jax.cli.settings import ClusterSettings
from catto_jax.runtime import flag_files
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.settings import FOUND_NAMES, Setting, declared, nearest, split_list
from catto_jax.training.settings import TrainSettings

_DEFINE: dict[type, Any] = {
    bool: flags.DEFINE_boolean,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
    tuple: flags.DEFINE_multi_string,
}


def flags_of(command: Command) -> dict[str, Setting]:
    """`plan` takes a launch's flags too, so that it reads the flag files of `train`."""
    has_launch = command.many_hosts or issubclass(command.settings, TrainSettings)
    return declared(command.settings) | (declared(ClusterSettings) if has_launch else {})


def parse(command: Command, argv: Sequence[str]) -> tuple[Keywords, ClusterSettings]:
    """Reads flags and flag files in order; a later value replaces an earlier one."""
    known, arguments, values = flags_of(command), [*_expand(argv)], flags.FlagValues()
    for name, each in known.items():
        _DEFINE[type(each.default)](name, each.default, each.rules.help, flag_values=values)
    if "terms" in known and any(re.fullmatch("--?terms(=.+)?", each) for each in arguments):
        for name in _given_numbers(arguments) - {*values}:  # Reading the terms checks the name.
            flags.DEFINE_float(name, None, "Of a term.", flag_values=values)
    try:
        _, *extra = values(["catto", *arguments])
    except flags.UnrecognizedFlagError as error:
        near = nearest(error.flagname, values)
        hint = f"Did you mean --{near}?" if near else "--help lists the flags."
        raise UserError(f"Unknown flag --{error.flagname}. {hint}") from None
    except flags.Error as error:
        raise UserError(f"{error}. --help shows what each flag takes.") from None
    if extra:
        raise UserError(f"Unexpected argument {extra[0]!r}. Write each setting as --name=value.")

    given: dict[str, Any] = {name: values[name].value for name in values if values[name].present}
    for name, each in known.items():
        if each.rules.required and not given.get(name, each.default):
            raise UserError(f"--{name} is required. {each.rules.help}")
        if name in given and isinstance(each.default, tuple):
            given[name] = split_list(given[name], each.rules.with_commas)
    launch = {name: given.pop(name) for name in declared(ClusterSettings) if name in given}
    return given, ClusterSettings(**launch if command.many_hosts else {})


def describe(command: Command) -> str:
    """The flags as `--help` shows them, the required ones first."""
    entries = []
    for each in sorted(flags_of(command).values(), key=lambda each: not each.rules.required):
        rules, default = each.rules, flag_files.as_text(each.default)
        need = "  (required)" if rules.required and not default else ""
        among = f" One of: {', '.join(rules.choices)}." if rules.one_of else ""
        entries.append(f"  --{each.name}={default}{need}\n      {spelled(rules.help)}{among}")
    return "\n".join([*entries, "  --flagfile=\n      A file of flags, one a line."])


def spelled(message: str) -> str:
    """With each setting that it names in backticks, such as `remat='always'`, as a flag."""
    known = {name for command in COMMANDS.values() for name in flags_of(command)}
    known |= {*FOUND_NAMES, flag_files.INCLUDE, "NAME_weight", "NAME_SETTING"}

    def as_flag(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name not in known:
            return match[0]
        if value in (None, "True", "False"):
            return f"--{'no' if value == 'False' else ''}{name}"
        text = re.fullmatch(r"'([^']*)'", value)
        return f"--{name}={shlex.quote(text[1]) if text else value}"

    # What stands in quotes is the user's own text.
    return re.sub(r"(?<!\w)'[^'\n]*'(?!\w)|`(\w+)(?:=([^`]*))?`", as_flag, message)


def _given_numbers(arguments: Sequence[str]) -> set[str]:
    """The flags whose value is one."""
    return {
        *re.findall(
            r"^--?(\w+)[=\n][-+]?(?:\.?\d[\d.e+-]*|inf)$", "\n".join(arguments), re.M | re.I
        )
    }


def _expand(argv: Sequence[str]) -> Iterator[str]:
    """With each flag file's entries in its place. absl's reader stumbles on a byte-order mark."""
    arguments = iter(argv)
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            yield argument
            continue
        for name, text in flag_files.entries(value if equals else next(arguments, "")):
            yield f"--{name}" if text is None else f"--{name}={text}"
