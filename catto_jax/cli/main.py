"""Finds the command, parses its flags, and turns a user's mistake into one message."""

import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from catto_jax import __version__
from catto_jax.cli import flags, process
from catto_jax.cli.commands import COMMANDS, Command
from catto_jax.runtime.errors import NO_ROOM, OUT_OF_MEMORY, LostProcess, UserError

_MESSAGES = ("advice", "warnings", "failed", "undefined")
_HELP = {"-h", "--help", "--helpfull", "--helpshort"}


def main(argv: Sequence[str] | None = None) -> int:
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name == "--version":
        print(__version__)
    elif name in _HELP:
        listing = "\n".join(f"  {name:<12}{each.run.__doc__}" for name, each in COMMANDS.items())
        print(
            f"catto COMMAND --flag=value ...\n\n{listing}\n\ncatto COMMAND --help lists its flags."
        )
    elif name not in COMMANDS:
        return _fail(f"Unknown command {name!r}. Choose from {', '.join(COMMANDS)}.")
    elif _HELP & set(arguments):
        command = COMMANDS[name]
        print(f"{command.run.__doc__}\n\n  catto {name} {command.example}\n")
        print(flags.describe(command))
    else:
        if argv is None:
            process.restart_with_tuned_malloc()
            process.drop_deprecated_memory_share()
            process.hide_repeated_errors()
        return _run(COMMANDS[name], arguments, owns_process=argv is None)
    return 0


def _run(command: Command, arguments: Sequence[str], owns_process: bool) -> int:
    try:
        keywords, cluster = flags.parse(command, arguments)
        if owns_process:
            process.keep_compiled_code(cluster)
        process.set_up_logs()
        if command.many_hosts:
            from catto_jax.cli.cluster import run_together  # JAX reads the variables on import.

            result = run_together(command, keywords, cluster)
        else:
            result = command.run(keywords)
    except UserError as error:
        _fail(str(error))
        if isinstance(error, LostProcess):
            os._exit(error.exit_code)  # JAX's own exit would wait for the process that is gone.
        return error.exit_code
    except OSError as error:
        if error.errno in NO_ROOM:
            return _fail(
                f"Could not write {error.filename or 'the output'} ({error.strerror}). What was "
                "saved is intact: make free space, and run the same command again."
            )
        return _fail(f"{error}. Check that path, its permissions and the free space.")
    except KeyboardInterrupt:
        _fail("Interrupted. What was saved is intact, and the same command goes on from it.")
        return 130
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return _fail(OUT_OF_MEMORY)
    if result:  # Of several processes, only the first has one.
        result = _with_flags(result)
        print("\n".join(_table(result)) if sys.stdout.isatty() else json.dumps(result))
    return 0


def _with_flags(value: Any, is_message: bool = False) -> Any:
    """A result whose messages name flags."""
    if isinstance(value, Mapping):
        return {k: _with_flags(v, is_message or k in _MESSAGES) for k, v in value.items()}
    if isinstance(value, list):
        return [_with_flags(each, is_message) for each in value]
    return flags.spelled(value) if is_message and isinstance(value, str) else value


def _fail(message: str) -> int:
    print(f"catto: {flags.spelled(message)}", file=sys.stderr, flush=True)
    return 1


def _table(result: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    width = max(map(len, result), default=0)
    for name, value in result.items():
        if name in ("advice", "warnings"):
            yield from (f"{indent}{name:<{width}}  {line}" for line in value)
        elif not isinstance(value, Mapping):
            # Rounding a threshold down would let in all the rows that tie at it.
            text = value if name == "threshold" else _cell(value)
            yield f"{indent}{_cell(name):<{width}}  {text}"
        elif value:
            yield f"{indent}{_cell(name)}"
            yield from _table(value, indent + "  ")


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_cell, value))}]"
    if isinstance(value, float):
        return f"{value:.4f}"
    return str(value) if str(value).isprintable() else repr(value)  # No terminal escapes.
