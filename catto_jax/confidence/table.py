"""Every built-in estimator, by the name that settings and files give it."""

import jax.numpy as jnp

from catto_jax.confidence import formulas
from catto_jax.confidence.answers import Answers, Estimator, PerAnswer

_FAR = -10.0


def _mean_token(answers: Answers) -> PerAnswer:
    return formulas.mean_token(answers.token_logps, where=answers.is_token)


def _sequence(answers: Answers) -> PerAnswer:
    return formulas.sequence(answers.token_logps, where=answers.is_token)


def _self_consistency(answers: Answers) -> PerAnswer:
    return formulas.similarity(answers.same, where=answers.is_sample)


def _similarity(answers: Answers) -> PerAnswer:
    return formulas.similarity(answers.similarities, where=answers.is_sample)


def _cocoa(answers: Answers) -> PerAnswer:
    logp = _sequence(answers)
    return formulas.cocoa(logp=logp, similarities=answers.similarities, where=answers.is_sample)


def _semantic_entropy(answers: Answers) -> PerAnswer:
    classes, logps = answers.classes, answers.sample_logps
    return -formulas.semantic_entropy(classes=classes, logps=logps, where=answers.is_sample)


def _discrete_entropy(answers: Answers) -> PerAnswer:
    return -formulas.discrete_entropy(answers.classes, where=answers.is_sample)


def _p_true(answers: Answers) -> PerAnswer:
    no, yes = answers.verdict_logps.T
    return formulas.p_true(no=no, yes=yes)


def _probability(logp: PerAnswer) -> PerAnswer:
    """It falls more slowly below e⁻¹⁰, or long answers would all round to 0 and tie."""
    return jnp.exp(jnp.maximum(logp, _FAR)) / (1 + jnp.maximum(_FAR - logp, 0))


ESTIMATORS: dict[str, Estimator] = {
    each.name: each
    for each in (
        Estimator("mean_token", _mean_token, jnp.exp),
        Estimator("sequence", _sequence, _probability),
        Estimator("self_consistency", _self_consistency, jnp.asarray),
        Estimator("similarity", _similarity, jnp.asarray),
        Estimator("cocoa", _cocoa, _probability),
        Estimator("semantic_entropy", _semantic_entropy),
        Estimator("discrete_entropy", _discrete_entropy, jnp.exp),
        Estimator("p_true", _p_true, jnp.asarray),
    )
}
