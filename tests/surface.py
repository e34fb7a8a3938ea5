"""The public names and flags, as data."""

import importlib
import inspect

from catto_jax.cli.commands import COMMANDS
from catto_jax.cli.flags import flags_of, parse

PACKAGES = ("losses", "metrics", "calibrators", "confidence", "decisions", "tasks")


def parse_flags(command, flags):
    return COMMANDS[command].settings.of(parse(COMMANDS[command], flags)[0])


def flags():
    """By command and flag: the default, and the values that it may take if they are listed."""
    return {
        name: {
            each.name: [repr(each.default), *each.rules.choices]
            for each in flags_of(command).values()
        }
        for name, command in COMMANDS.items()
    }


def names():
    """By dotted name: each parameter's name, kind and default; or a table's keys."""
    found = {}
    for package in PACKAGES:
        module = importlib.import_module(f"catto_jax.{package}")
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{package}.{name}"] = _parameters(value) if callable(value) else [*value]
    return found


def _parameters(function):
    return [
        f"{'*' * (p.kind == p.KEYWORD_ONLY)}{p.name}"
        + f"={p.default!r}" * (p.default is not p.empty)
        for p in inspect.signature(function).parameters.values()
    ]
