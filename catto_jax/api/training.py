"""`train`: from Python's values to the setup of a run."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any

import optax

from catto_jax.api.models import AnyModel, local_model, name_of, second_model
from catto_jax.benchmarks import Definition, check_set_name, named_entries
from catto_jax.data.readers.python_rows import Data, absolute, as_source
from catto_jax.data.readers.storage import Source
from catto_jax.methods.rcft.stage import RcftStage
from catto_jax.options import ClusterOptions, TrainOptions, flagfile
from catto_jax.options.keywords import from_keywords
from catto_jax.options.training import term_weights
from catto_jax.runtime import files
from catto_jax.runtime.errors import BadKeyword, UserError
from catto_jax.training import run
from catto_jax.training.optimizers import ADAMW_FLAGS, AdamW, Custom
from catto_jax.training.own_terms import OwnTerms
from catto_jax.training.recipe import Setup
from catto_jax.training.terms import Term

_log = logging.getLogger(__name__)


def train(
    model: AnyModel,
    train_data: Data,
    *,
    eval_data: Mapping[str, Data] | Iterable[str] | Data | None = None,
    terms: Iterable[Term] | str | os.PathLike[str] = (),
    optimizer: optax.GradientTransformation | None = None,
    **keywords: Any,
) -> run.Run:
    """Trains a copy of the model, with DPO and a calibration term unless keywords say otherwise.

    Args:
        model: What `load` returned, a run's `.model`, a Hub name or a folder.
        train_data: Pairs or questions: a list of dicts, a `datasets.Dataset`, or a path or name.
        eval_data: One held-out set, or a dict of them by name. A set is data, a flag file, a
            ready-made set such as "@mmlu[:100]", or a dict of `data` and its own settings.
        terms: Added to the terms that the keywords ask for. Or a Python file that sets `TERMS`.
        optimizer: Any Optax transformation, in place of AdamW and its learning rate. The gradient
            is first clipped to `max_grad_norm`.
        **keywords: The other flags of `catto train`. With `output_dir` the run is stored there,
            and the same call resumes it. Without, nothing is written.

    Returns:
        The trained `.model`, the `.history` of its updates, and its `.evaluations`.
    """
    given = {"eval_data": eval_data, "terms": terms, "optimizer": optimizer}
    return run.train(setup_for(model, train_data, **given, **keywords), read_model=True)


def keywords_of(options: TrainOptions) -> dict[str, Any]:
    """A command's flags as the arguments of `train`."""
    launch = ClusterOptions().flags()
    return {name: value for name, value in options.flags().items() if name not in launch}


def setup_for(
    model: AnyModel,
    train_data: Data,
    *,
    eval_data: Any = None,
    terms: Any = (),
    optimizer: optax.GradientTransformation | None = None,
    **keywords: Any,
) -> Setup:
    """What `train` runs. It reads no model and no data."""
    if launch := sorted(keywords.keys() & ClusterOptions().flags()):
        raise BadKeyword(
            f"{launch[0]} is for the command alone. In Python, call jax.distributed.initialize "
            "before anything else."
        )
    own = OwnTerms.of(terms)
    weights = [f"{term.name}_weight" for term in own.terms]
    # Beside a file, as on the command line, any NAME_weight is taken to be of one of its terms.
    others = [name for name in keywords.keys() - TrainOptions().flags() if name.endswith("_weight")]
    given = {name: keywords.pop(name) for name in others if own.file or name in weights}
    own = own.weighted(term_weights({k: v for k, v in given.items() if v is not None}))

    reference = second_model(keywords, "reference_model")
    options = from_keywords(
        TrainOptions, {"model": name_of(model), **keywords}, also=["optimizer", *weights]
    )
    policy = local_model(model, options, keywords)
    source, sets = as_source(train_data, "train_data"), _held_out(eval_data)
    of_model: dict[str, Any] = policy.options.flags() | {"model": policy.name}
    options = dataclasses.replace(
        options,
        **of_model,
        train_data=str(source),
        eval_data=tuple(f"{name}={_entry(each)}" for name, each in sets.items()),
        terms=own.file,
        term_weights=own.constant_weights,
    )
    _check_keywords(options, keywords, has_optimizer=optimizer is not None)
    later = []
    if steps := options.rcft_steps:
        later = [RcftStage(steps, options.rcft_weight, options.rcft_rounds, options.sft_smoothing)]
    return Setup(
        model=policy,
        train_data=source,
        eval_data=sets,
        options=_with_absolute_paths(options, source),
        reference=reference,
        own=own,
        optimizer=AdamW() if optimizer is None else Custom(optimizer),
        later_stages=later,
    )


def _held_out(given: Any) -> dict[str, Definition]:
    if given is None:
        return {}
    if isinstance(given, Mapping):
        return {check_set_name(name): _definition(name, each) for name, each in given.items()}
    if isinstance(given, str):
        return dict(named_entries(flagfile.join_lists([given], with_commas=False)))
    listed = [given] if isinstance(given, os.PathLike) else given
    if isinstance(listed, list | tuple) and all(isinstance(x, str | os.PathLike) for x in listed):
        return dict(named_entries([os.fspath(each) for each in listed]))
    return {"eval": as_source(given, "eval_data")}


def _definition(name: str, given: Any) -> Definition:
    """A mapping holds settings if it has `data`, unless that is one of several columns."""
    title = f"eval_data[{name!r}]"
    if not isinstance(given, Mapping) or "data" not in given:
        return as_source(given, title)
    lengths = {
        len(x) if hasattr(x, "__len__") and not isinstance(x, str) else -1 for x in given.values()
    }
    if len(given) > 1 and len(lengths) == 1 and -1 not in lengths:
        return as_source(given, title)
    return {**given, "data": as_source(given["data"], title)}


def _entry(definition: Definition) -> str:
    """As the run's record names it."""
    return _absolute(definition["data"] if isinstance(definition, Mapping) else definition)


def _check_keywords(options: TrainOptions, given: Mapping[str, Any], has_optimizer: bool) -> None:
    if options.profile_steps and not options.output_dir:
        raise UserError("profile_steps writes its traces into output_dir. Give one.")
    if options.cache_states and not (options.output_dir or options.cache_dir):
        raise UserError("cache_states needs a folder. Give cache_dir or output_dir.")
    if has_optimizer and (unused := [name for name in ADAMW_FLAGS if name in given]):
        _log.warning("Not used, since the optimizer has its own: %s.", ", ".join(unused))


def _with_absolute_paths(options: TrainOptions, train_data: Source) -> TrainOptions:
    """So that the saved flags work from any folder."""
    inputs = ("model", "tokenizer", "reference_model", "terms")
    outputs = [name for name in ("output_dir", "cache_dir") if getattr(options, name)]
    paths: dict[str, Any] = {name: _absolute(getattr(options, name)) for name in inputs}
    paths |= {name: str(files.shared_path(getattr(options, name)).absolute()) for name in outputs}
    return dataclasses.replace(options, **paths, train_data=_absolute(train_data))


def _absolute(source: Source) -> str:
    return str(absolute(source))
