"""The one exception that reaches users as a message, with no traceback."""


class UserError(Exception):
    """Something that the user can put right. The message says where, what and how."""

    exit_code = 1


def first_line(error: BaseException) -> str:
    """The gist of a library's exception, to quote in a `UserError`."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


class Preempted(UserError):
    """The run saved and stopped on SIGTERM."""

    exit_code = 143  # As a shell reports that signal.


class LostProcess(UserError):
    exit_code = 75  # sysexits.h's "try again".
