"""The one exception that reaches users as a message, with no traceback."""

import errno
import signal
from collections.abc import Iterable

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # The system's codes for a full disk.
OUT_OF_MEMORY = (
    "The device ran out of memory. Try `remat='always'`, a smaller `row_length` or `max_length`, "
    "more fsdp in `mesh`, or `lora_rank`; to generate, a lower `batch_size`."
)


class UserError(Exception):
    """Something that the user can put right. The message says where, what and how."""

    exit_code = 1


def first_line(error: BaseException) -> str:
    """The gist of a library's exception, to quote in a `UserError`."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


class BadKeyword(UserError, TypeError):
    """A Python call names a setting that does not exist, or gives one a value of another type."""


class Changed(UserError):
    """A folder holds work that was begun with other settings or files."""

    def __init__(self, folder: object, differences: Iterable[str], remedy: str) -> None:
        self.differences = list(differences)
        super().__init__(
            f"{folder} holds a run that differs: {'; '.join(self.differences)}. To resume it "
            f"{remedy}; for a new run name another `output_dir`."
        )


class Busy(UserError):
    """Another process holds the folder."""


class CannotSave(UserError):
    """A checkpoint could not be written, which says nothing of the run itself."""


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
