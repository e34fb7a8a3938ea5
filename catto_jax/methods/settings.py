"""The settings that `dca` and `litcab` share."""

from catto_jax.data.settings import QuestionSettings, Rows, as_rows
from catto_jax.inference.settings import ModelSettings, new_tokens_setting
from catto_jax.runtime.settings import Place, argument, setting


class MethodSettings(QuestionSettings, ModelSettings):
    train_data: Rows = argument("Questions to learn from.", kw_only=False, convert=as_rows)
    eval_data: Rows = argument("Held-out questions.", kw_only=False, convert=as_rows)
    output_dir: Place = setting(
        "", "Where each stage's files go. Work that was stopped resumes from them.", required=True
    )
    max_train_rows: int = setting(0, "Use so many, drawn from `seed`; 0 is all.", at_least=0)
    max_eval_rows: int = setting(0, "Likewise, of the held-out questions.", at_least=0)
    max_new_tokens: int = new_tokens_setting(24)
    temperature: float = setting(1.0, "For the samples to learn from; 0 is greedy.", at_least=0)
    seed: int = setting(0, "For the rows, the samples and the training.", at_least=0, below=2**31)
