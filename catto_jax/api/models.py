"""`load`, and the model that another function's caller means."""

import os
from collections.abc import Mapping
from typing import Any

import jax

from catto_jax.inference.loading import HostedModel, LanguageModel
from catto_jax.options import HostedOptions, ModelOptions
from catto_jax.options.keywords import from_keywords
from catto_jax.runtime import files, hosts
from catto_jax.runtime.errors import BadKeyword, UserError

AnyModel = LanguageModel | str | os.PathLike[str]


def load(model: str | os.PathLike[str], **keywords: Any) -> LanguageModel:
    """Reads a model and its tokenizer, and puts the weights on the devices.

    Args:
        model: A Hub name (NAME or NAME@REVISION), or a folder in Hugging Face format, which may be
            in a bucket.
        **keywords: `dtype`, `tokenizer`, `mesh` and `attention`, as the commands' flags.
    """
    loaded = LanguageModel(
        from_keywords(ModelOptions, {"model": name_of(model), **keywords})
    ).open()
    _ = loaded.weights
    return loaded


def name_of(model: AnyModel, keyword: str = "model") -> str:
    if isinstance(model, LanguageModel):
        return model.name
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise BadKeyword(
            f"{keyword} is {type(model).__name__} {model!r:.60}. Give a Hub name, a folder, what "
            "catto.load returned, or a run's .model."
        )
    return os.fspath(model)


def local_model(model: AnyModel, options: ModelOptions, given: Mapping[str, Any]) -> LanguageModel:
    """A loaded model keeps its own settings, but for those among the keywords that were `given`."""
    if not isinstance(model, LanguageModel):
        return LanguageModel(options)
    named = (name for name in model.options.flags() if given.get(name) is not None)
    return model.with_options(**{name: getattr(options, name) for name in named})


def local_or_hosted(
    model: AnyModel, options: ModelOptions, given: Mapping[str, Any]
) -> LanguageModel | HostedModel:
    if not (hosted := options.as_(HostedOptions)).base_url:
        return local_model(model, options, given)
    if isinstance(model, LanguageModel):
        raise UserError("With base_url, give the name under which the endpoint serves the model.")
    return HostedModel(options.model, hosted)


def ready_together(model: LanguageModel | HostedModel, records: object) -> None:
    """Of several processes, each must find the model, and all must have the same rows."""
    if jax.process_count() == 1:
        return
    if isinstance(model, HostedModel):
        raise UserError("--base_url is for one process. Raise --concurrency for more at once.")
    model.open().check_weights()
    source = model.source
    described = source.architecture.identity(), source.end_tokens, model.encoder.fingerprint
    hosts.require_alike(
        {
            "The data's hash": files.digest(records),
            "The hash of the model's config and tokenizer": files.digest(described),
            "--dtype": model.spec.dtype,
        }
    )


def second_model(keywords: dict[str, Any], name: str) -> str | LanguageModel:
    """The model that a keyword gives, if any. Its name is left in the keywords in its place."""
    if not (given := keywords.get(name)):
        return ""
    keywords[name] = name_of(given, name)
    return given if isinstance(given, LanguageModel) else keywords[name]
