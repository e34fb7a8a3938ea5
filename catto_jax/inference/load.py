"""`load`, and the model that other functions' settings name."""

import jax

from catto_jax.inference.language_model import HostedModel, LanguageModel
from catto_jax.inference.settings import HostedSettings, ModelSettings
from catto_jax.runtime import files, hosts
from catto_jax.runtime.errors import UserError
from catto_jax.runtime.settings import declared, takes


@takes(ModelSettings)
def load(settings: ModelSettings) -> LanguageModel:
    """Reads a model and its tokenizer, and puts the weights on the devices."""
    loaded = local_model(settings).open()
    _ = loaded.weights
    return loaded


def local_model(settings: ModelSettings) -> LanguageModel:
    """A loaded model keeps its own settings, but for those that are not left at their defaults."""
    if not isinstance(model := settings.model, LanguageModel):
        return LanguageModel(settings)
    own = settings.keywords(ModelSettings)
    changed = (name for name, each in declared(ModelSettings).items() if own[name] != each.default)
    return model.with_settings(**{name: own[name] for name in changed if name != "model"})


def local_or_hosted(settings: ModelSettings) -> LanguageModel | HostedModel:
    if not (hosted := settings.part(HostedSettings)).base_url:
        return local_model(settings)
    if isinstance(settings.model, LanguageModel):
        raise UserError("With `base_url`, give the name under which the endpoint serves the model.")
    return HostedModel(settings.model, hosted)


def check_processes_agree(model: LanguageModel | HostedModel, records: object) -> None:
    """Of several processes, each must find the model, and all must have the same rows."""
    if jax.process_count() == 1:
        return
    if isinstance(model, HostedModel):
        raise UserError("`base_url` is for one process. Raise `concurrency` for more at once.")
    model.open().check_weights()
    source = model.source
    described = source.architecture.identity(), source.end_tokens, model.encoder.fingerprint
    hosts.require_alike(
        {
            "The data's hash": files.digest(records),
            "The hash of the model's config and tokenizer": files.digest(described),
            "`dtype`": model.spec.dtype,
        }
    )
