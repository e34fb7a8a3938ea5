"""The one exception that reaches users as a message, with no traceback."""

import signal

OUT_OF_MEMORY = (
    "The device ran out of memory. Try --remat=always, a smaller --row_length or --max_length, "
    "more fsdp in --mesh, or --lora_rank; to generate, a lower --batch_size."
)


class UserError(Exception):
    """Something that the user can put right. The message says where, what and how."""

    exit_code = 1


def first_line(error: BaseException) -> str:
    """The gist of a library's exception, to quote in a `UserError`."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


class Busy(UserError):
    """Another process holds the folder."""


class Diverged(UserError):
    """The loss is not finite, which every process sees alike."""


class Preempted(UserError):
    """The run saved and stopped on a signal."""

    def __init__(self, cause: signal.Signals, step: int) -> None:
        name = "Ctrl-C" if cause == signal.SIGINT else cause.name
        super().__init__(f"Stopped by {name}, with update {step} saved. The same command resumes.")
        self.exit_code = 128 + cause  # As a shell reports it.


class LostProcess(UserError):
    exit_code = 75  # sysexits.h's "try again".
