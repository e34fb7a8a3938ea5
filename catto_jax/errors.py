"""The one exception that reaches users as a message, with no traceback."""


class UserError(Exception):
    """Something that the user can put right. The message says where, what and how."""


def first_line(error: BaseException) -> str:
    """The gist of a library's exception, to quote in a `UserError`."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
