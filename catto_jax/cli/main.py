"""Finds the command, parses its flags, and turns a user's mistake into one message."""

import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from catto_jax import __version__
from catto_jax.cli import (
    apply,
    calibrate,
    check,
    claims,
    compare,
    dca,
    decide,
    evaluate,
    export,
    generate,
    litcab,
    plan,
    process,
    quickstart,
    score,
    sweep,
    table,
    train,
)
from catto_jax.options import flagfile
from catto_jax.runtime.errors import NO_ROOM, OUT_OF_MEMORY, LostProcess, UserError

# Each has OPTIONS, EXAMPLE and run(), and imports JAX only in run(), so that help comes at once.
COMMANDS: dict[str, Any] = {
    "quickstart": quickstart,
    "train": train,
    "sweep": sweep,
    "table": table,
    "plan": plan,
    "check": check,
    "score": score,
    "evaluate": evaluate,
    "calibrate": calibrate,
    "apply": apply,
    "generate": generate,
    "decide": decide,
    "compare": compare,
    "dca": dca,
    "litcab": litcab,
    "claims": claims,
    "export": export,
}
_HELP = {"-h", "--help", "--helpfull", "--helpshort"}


def main(argv: Sequence[str] | None = None) -> int:
    name, *flags = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name == "--version":
        print(__version__)
    elif name in _HELP:
        listing = "\n".join(f"  {name:<12}{module.__doc__}" for name, module in COMMANDS.items())
        print(
            f"catto COMMAND --flag=value ...\n\n{listing}\n\ncatto COMMAND --help lists its flags."
        )
    elif name not in COMMANDS:
        return _fail(f"Unknown command {name!r}. Choose from {', '.join(COMMANDS)}.")
    elif _HELP & set(flags):
        command = COMMANDS[name]
        print(f"{command.__doc__}\n\n  {command.EXAMPLE}\n\n{flagfile.describe(command.OPTIONS)}")
    else:
        if argv is None:
            process.restart_with_tuned_malloc()
            process.drop_deprecated_memory_share()
            process.hide_repeated_errors()
        return _run(COMMANDS[name], flags, owns_process=argv is None)
    return 0


def _run(command: Any, flags: Sequence[str], owns_process: bool) -> int:
    try:
        options = flagfile.parse(command.OPTIONS, flags)
        if owns_process:
            process.keep_compiled_code(options)
        process.set_up_logs()
        result = command.run(options)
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
        print("\n".join(_table(result)) if sys.stdout.isatty() else json.dumps(result))
    return 0


def _fail(message: str) -> int:
    print(f"catto: {message}", file=sys.stderr, flush=True)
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
