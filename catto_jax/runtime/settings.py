"""How a package declares its settings: once, with type, default, help and limits.

A class of settings is a function's signature, through `takes`, and a command's flags, through
`cli`. A message names a setting in backticks and as Python spells it, such as `remat='always'`.
`cli` shows that as the flag.
"""

import dataclasses
import difflib
import functools
import inspect
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import (
    Any,
    ClassVar,
    Concatenate,
    Generic,
    ParamSpec,
    Self,
    TypeVar,
    dataclass_transform,
)

import numpy as np

from catto_jax.runtime.errors import BadKeyword, UserError

P = ParamSpec("P")
S = TypeVar("S", bound="Settings")
T = TypeVar("T")
R = TypeVar("R")
Given = TypeVar("Given")
Held = TypeVar("Held")

FUNCTION = "function:"  # With its name, what a record holds in place of a function.

FOUND_NAMES: set[str] = set()  # Of settings that no class declares, such as a term's.

_KINDS: dict[type, tuple[Any, str]] = {
    bool: (bool | np.bool_, "True or False"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    str: (str, "a string"),
}


class Converted(Generic[Given, Held]):
    """Tells type checkers that a setting is given as one type, and held as another."""

    def __get__(self, instance: object, owner: object) -> Held:
        raise NotImplementedError

    def __set__(self, instance: object, value: Given) -> None:
        raise NotImplementedError


PathName = str | os.PathLike[str]
Place = Converted[PathName | None, str]
Names = Converted[str | Iterable[str | float] | None, tuple[str, ...]]


@dataclasses.dataclass(frozen=True)
class Rules:
    """What is declared of a setting, beside its default.

    Attributes:
        one_of: The values that it may take. A function gives those that are slow to find.
        convert: From what a caller gave, and the setting's name, to what it holds. Without one,
            the value must have the default's type.
        required: A command must give it.
        may_change: A resumed run may give another value.
        with_commas: It is a list whose items are not split at commas.
    """

    help: str
    one_of: tuple[str, ...] | Callable[[], Iterable[str]] = ()
    at_least: float = -math.inf
    above: float = -math.inf
    below: float = math.inf
    convert: Callable[[Any, str], Any] | None = None
    required: bool = False
    may_change: bool = False
    with_commas: bool = False

    @property
    def choices(self) -> tuple[str, ...]:
        return tuple(self.one_of() if callable(self.one_of) else self.one_of)


@dataclasses.dataclass(frozen=True)
class Setting:
    name: str
    default: Any
    rules: Rules

    def checked(self, value: Any) -> Any:
        """The value as it is held. None stands for the default."""
        if value is None or value is self.default:
            return self.default
        if self.rules.convert:
            return self.rules.convert(value, self.name)
        if isinstance(self.default, tuple):
            if isinstance(value, tuple):  # As it is held, where an item may have a comma.
                return tuple(dict.fromkeys(map(str, value)))
            is_one = isinstance(value, str) or not isinstance(value, Iterable)
            return split_list(map(str, [value] if is_one else value), self.rules.with_commas)
        value = of_type(type(self.default), value, self.name)
        value = value.lower() if self.rules.one_of else value
        if wanted := self._broken_rule(value):
            raise UserError(f"`{self.name}={value!r}` is not allowed: it must be {wanted}.")
        return value

    def _broken_rule(self, value: Any) -> str | None:
        rules = self.rules
        if isinstance(value, str):
            is_listed = not rules.one_of or value in rules.choices
            return None if is_listed else f"one of {', '.join(rules.choices)}"
        if isinstance(value, float) and not math.isfinite(value):
            return "a finite number"
        if value < rules.at_least:
            return f"at least {rules.at_least}"
        if value <= rules.above:
            return f"above {rules.above}"
        return f"below {rules.below}" if value >= rules.below else None


def setting(default: Any, help: str, **rules: Any) -> Any:
    """A field that is a keyword and a flag. `rules` are those of `Rules`."""
    return dataclasses.field(default=default, metadata={"rules": Rules(help, **rules)})


def argument(help: str, *, kw_only: bool, default: Any = dataclasses.MISSING, **rules: Any) -> Any:
    """A setting that may also be given by position. Without a `default`, a call must give it."""
    is_needed = default is dataclasses.MISSING
    metadata = {"rules": Rules(help, required=is_needed, **rules), "needed": is_needed}
    return dataclasses.field(
        default="" if is_needed else default, kw_only=kw_only, metadata=metadata
    )


# Not declared frozen, though it is: mypy would then misread an inherited `Converted`.
@dataclass_transform(kw_only_default=True, field_specifiers=(argument,))
class Settings:
    """Each subclass is a frozen dataclass. A plain field is a keyword, but no flag."""

    _declared: ClassVar[dict[str, Setting]] = {}

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        own = (field for field in _fields(cls) if field.metadata)
        cls._declared = {f.name: Setting(f.name, f.default, f.metadata["rules"]) for f in own}

    def __post_init__(self) -> None:
        for name, each in declared(type(self)).items():
            object.__setattr__(self, name, each.checked(getattr(self, name)))
        self.check_combinations()

    def check_combinations(self) -> None:
        """Refuses values that do not go together. A subclass calls its parents' too."""

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """From what a caller gave, and no more. A subclass may add defaults that follow from it."""
        known = [field.name for field in _fields(cls)]
        for name in sorted(keywords.keys() - {*known}):
            raise unknown_keyword(name, known)
        return cls(**{name: value for name, value in keywords.items() if value is not None})

    def keywords(self, only: "type[Settings]") -> dict[str, Any]:
        """The values of those settings that this class and `only` share, to pass on."""
        shared = {field.name for field in _fields(only)}
        return {f.name: getattr(self, f.name) for f in _fields(type(self)) if f.name in shared}

    def part(self, kind: type[S], only: "type[Settings] | None" = None, /, **changes: Any) -> S:
        """Settings of another class, with the values that both have, or `only` some class's."""
        return kind(**self.keywords(only or kind) | changes)

    def recorded(self) -> dict[str, Any]:
        """Each setting as files keep it: a model, some rows or a function by its name."""
        return {name: _plain(getattr(self, name)) for name in declared(type(self))}


def declared(kind: type[Settings]) -> dict[str, Setting]:
    """The settings that are flags too."""
    return kind._declared


def takes(kind: Callable[P, S]) -> Callable[[Callable[[S], R]], Callable[P, R]]:
    """Gives a function of settings the signature of their class, for callers and their editors."""
    return functools.partial(_with_signature, kind, 0)


def method_takes(
    kind: Callable[P, S],
) -> Callable[[Callable[[T, S], R]], Callable[Concatenate[T, P], R]]:
    """`takes`, for a method."""
    return functools.partial(_with_signature, kind, 1)


def _with_signature(kind: Any, skipped: int, function: Callable[..., R]) -> Callable[..., R]:
    """`skipped` is the number of the function's own parameters before the settings."""
    fields = sorted(_fields(kind), key=lambda field: field.kw_only is True)
    by_position = [field.name for field in fields if not field.kw_only]
    needed = [field.name for field in fields if field.metadata.get("needed")]

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> R:
        placed = dict(zip(by_position, arguments[skipped:], strict=False))
        if len(placed) < len(arguments) - skipped or placed.keys() & keywords:
            raise BadKeyword(f"Give {', '.join(by_position)} once, and all else by keyword.")
        settings = kind.of(placed | keywords)
        for name in (name for name in needed if getattr(settings, name) in ("", ())):
            raise BadKeyword(f"`{name}` is required. {declared(kind)[name].rules.help}")
        return function(*arguments[:skipped], settings)

    own, parameters = inspect.signature(function), inspect.signature(kind).parameters.values()
    shown = (
        each.replace(
            default=each.empty if each.name in needed else each.default,
            annotation=_given_type(each.annotation),
        )
        for each in parameters
    )
    call.__signature__ = own.replace(parameters=[*[*own.parameters.values()][:skipped], *shown])  # type: ignore[attr-defined]
    described = (f for f in fields if f.metadata)
    lines = (f"    {f.name}: {f.metadata['rules'].help}" for f in described)
    call.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Settings:", *lines])
    return call


def of_type(kind: type[T], value: Any, name: str) -> T:
    """A plain bool, int, float or str. A path counts as its text."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    accepted, wanted = _KINDS[kind]
    if not isinstance(value, accepted) or (isinstance(value, bool) and kind is not bool):
        raise BadKeyword(f"`{name}={value!r:.80}` is not allowed: it must be {wanted}.")
    return kind(value)  # type: ignore[call-arg]


def path_or_value(given: Any, name: str) -> Any:
    """A `convert` for a setting that is a file or what the file holds. Its user checks which."""
    return of_type(str, given, name) if isinstance(given, os.PathLike) or not given else given


def split_list(values: Iterable[str], with_commas: bool = False) -> tuple[str, ...]:
    r"""Each value adds its items to the list, and an empty one clears it. `\,` is a comma."""
    items: list[str] = []
    for value in values:
        parts = [part.replace(r"\,", ",") for part in re.split(r"(?<!\\),", value)]
        items = items + ([value] if with_commas else parts) if value else []
    return tuple(dict.fromkeys(filter(None, map(str.strip, items))))


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The known name that a misspelt one most likely means."""
    return next(iter(difflib.get_close_matches(name.lower().replace("-", "_"), [*known], 1)), None)


def unknown_keyword(name: str, known: Iterable[str]) -> BadKeyword:
    FOUND_NAMES.add(name)
    hint = f"Did you mean `{near}`?" if (near := nearest(name, known)) else "The help lists all."
    return BadKeyword(f"Unknown setting `{name}`. {hint}")


def _fields(kind: Any) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(kind)


def _given_type(annotation: Any) -> Any:
    is_converted = getattr(annotation, "__origin__", None) is Converted
    return annotation.__args__[0] if is_converted else annotation


def _plain(value: Any) -> Any:
    if isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if callable(value):
        return FUNCTION + getattr(value, "__name__", type(value).__name__)
    return str(value)
