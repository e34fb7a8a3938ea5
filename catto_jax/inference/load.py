"""`load`, and the model that other functions' settings name."""

from catto_jax.inference.language_model import HostedModel, LanguageModel
from catto_jax.inference.settings import HostedSettings, ModelSettings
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
