"""The settings that `dca` and `litcab` share."""

from catto_jax.inference.settings import new_tokens_setting
from catto_jax.runtime.settings import Settings, setting


class MethodSettings(Settings):
    train_data: str = setting("", "Questions to learn from.", required=True)
    eval_data: str = setting("", "Held-out questions.", required=True)
    output_dir: str = setting(
        "", "Where each stage's files go. The same command resumes.", required=True
    )
    max_train_rows: int = setting(0, "Use so many, drawn from `seed`; 0 is all.", at_least=0)
    max_eval_rows: int = setting(0, "Likewise, of the held-out questions.", at_least=0)
    max_new_tokens: int = new_tokens_setting(24)
    temperature: float = setting(1.0, "For the samples to learn from; 0 is greedy.", at_least=0)
    seed: int = setting(0, "For the rows, the samples and the training.", at_least=0, below=2**31)
