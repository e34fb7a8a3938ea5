"""What every command's settings share: a field with its help and limits, and their check."""

import dataclasses
import difflib
import math
from collections.abc import Iterable
from typing import Any, TypeVar

from catto_jax.runtime.errors import UserError

T = TypeVar("T", bound="Options")


def option(
    default: Any,
    help: str,
    *,
    one_of: tuple[str, ...] = (),
    at_least: float | None = None,
    above: float | None = None,
    below: float | None = None,
    required: bool = False,
    may_change: bool = False,
    with_commas: bool = False,
) -> Any:
    """A field with its help and its limits.

    A command line must give what is `required`. `may_change` lets a resumed run give another
    value. A list `with_commas` is not split at them.
    """
    rules = {"one_of": one_of, "at_least": at_least, "above": above, "below": below}
    traits = {"required": required, "may_change": may_change, "with_commas": with_commas}
    return dataclasses.field(default=default, metadata={"help": help, **traits, **rules})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Checks each field against its limits."""

    def as_(self, kind: type[T], only: type["Options"] | None = None, /, **changes: Any) -> T:
        """Another command's options, with the fields that both have, or `only` some class's."""
        shared = {field.name for field in dataclasses.fields(only or kind)}
        own = dataclasses.asdict(self)
        return kind(**{name: own[name] for name in own.keys() & shared} | changes)

    def flags(self) -> dict[str, Any]:
        """Each flag's value."""
        return {field.name: getattr(self, field.name) for field in flag_fields(self)}

    def __post_init__(self) -> None:
        for field in flag_fields(self):
            value = getattr(self, field.name)
            if wanted := _broken_rule(value, field.metadata):
                raise UserError(f"--{field.name}={value} is not allowed: it must be {wanted}.")


def flag_fields(options: Options | type[Options]) -> list[dataclasses.Field[Any]]:
    """The fields that `option` made."""
    return [field for field in dataclasses.fields(options) if field.metadata]


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The known name that a misspelt one most likely means."""
    return next(iter(difflib.get_close_matches(name.lower().replace("-", "_"), [*known], 1)), None)


def _broken_rule(value: Any, rules: Any) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return "a finite number"
    if rules["one_of"] and value not in rules["one_of"]:
        return f"one of {', '.join(rules['one_of'])}"
    if rules["at_least"] is not None and value < rules["at_least"]:
        return f"at least {rules['at_least']}"
    if rules["above"] is not None and value <= rules["above"]:
        return f"above {rules['above']}"
    if rules["below"] is not None and value >= rules["below"]:
        return f"below {rules['below']}"
    return None
