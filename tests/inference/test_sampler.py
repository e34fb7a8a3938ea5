import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from catto_jax.data.packing import Example
from catto_jax.inference import decoding
from catto_jax.inference.decoding import Decoding
from catto_jax.inference.forward import token_stats
from catto_jax.inference.lanes import Lanes
from catto_jax.inference.language_model import LanguageModel
from catto_jax.inference.sampler import Sampler
from catto_jax.inference.settings import ModelSettings
from catto_jax.models import cache
from catto_jax.models.decoder import Model
from catto_jax.models.weights import load_weights

import naive
import tiny


def sampler_of(folder, stops=tiny.STOPS, dtype="float32"):
    opened = LanguageModel(ModelSettings(model=str(folder), dtype=dtype))
    model = Model(opened.spec, load_weights(opened.source, opened.spec, trainable=True))
    return Sampler(model, np.isin(np.arange(opened.spec.architecture.vocab_size), stops))


def run(sampler, prompts, *decodings):
    """For each decoding, each prompt's samples."""
    seeds = np.arange(2 * len(prompts), dtype=np.uint32).reshape(-1, 2)
    found = {}
    for batch in sampler.run([np.array(p, np.int32) for p in prompts], seeds, decodings):
        found |= batch
    return list(zip(*(found[i] for i in range(len(prompts))), strict=True))


def tokens(found):
    return [sample.tokens.tolist() for samples in found for sample in samples]


@pytest.mark.parametrize("family", tiny.TEXT_FAMILIES)
def test_greedy_and_beams_equal_transformers(tmp_path, family):
    kinds = Decoding(tiny.NEW_TOKENS), Decoding(tiny.NEW_TOKENS, beams=tiny.BEAMS)
    sampler = sampler_of(tiny.write_talker(tmp_path, family))
    greedy, beam = map(tokens, run(sampler, tiny.PROMPTS, *kinds))
    assert {"greedy": greedy, "beam": beam} == tiny.FAMILIES[family]["generation"]


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        *((family, "float32") for family in ("gemma3", "gemma2", "granite_moe")),
        *((family, "bfloat16") for family in ("llama3", "olmo3")),
    ],
)
def test_a_call_for_each_layer_changes_no_token(model, monkeypatch, family, dtype):
    loaded = LanguageModel(ModelSettings(model=str(model(family)), dtype=dtype)).for_sampling()
    sampler = Sampler(loaded, np.zeros(loaded.spec.architecture.vocab_size, bool))
    (whole,) = run(sampler, tiny.PROMPTS, Decoding(8, beams=2))
    monkeypatch.setattr(cache, "_LARGE_LAYER", 0)
    (by_layer,) = run(sampler, tiny.PROMPTS, Decoding(8, beams=2))
    assert tokens(by_layer) == tokens(whole)
    for (a,), (b,) in zip(by_layer, whole, strict=True):
        np.testing.assert_allclose(a.logps, b.logps, atol=1e-4 if dtype == "float32" else 0.05)


@pytest.mark.slow
def test_so_they_do_on_real_weights(smollm, golden):
    wanted, sampler = golden("generation")["real"], sampler_of(tiny.REAL_MODEL, [2])
    greedy, beam = map(tokens, run(sampler, wanted["prompts"], Decoding(20), Decoding(20, beams=4)))
    assert (greedy, beam) == (wanted["greedy"], wanted["beam"])


def test_samples_carry_the_models_own_probabilities_whatever_the_batch(model):
    sampler = sampler_of(model("gemma2"))
    kind = Decoding(tiny.NEW_TOKENS, samples=3, temperature=1.5, top_k=50, top_p=0.9)
    (found,), (in_twos,) = (run(sampler._replace(batch_size=n), tiny.PROMPTS, kind) for n in (0, 2))
    assert tokens(found) == tokens(in_twos)
    assert len(set(map(str, tokens(found)))) == 15

    pairs = zip(tiny.PROMPTS, found, strict=True)
    examples = [Example(np.int32(p), tuple(each.tokens for each in own)) for p, own in pairs]
    for samples, stats in zip(found, token_stats(sampler.model, examples, ""), strict=True):
        for sample, scored in zip(samples, stats, strict=True):
            np.testing.assert_allclose(sample.logps, scored.target_logp, atol=1e-4)
            assert not sampler.stops[sample.tokens[:-1]].any()


@pytest.mark.parametrize(("by_layer", "unchecked"), [(False, 1), (True, 3)])
def test_a_sequence_is_the_same_in_a_lane_and_a_row_that_others_had(
    model, monkeypatch, by_layer, unchecked
):
    """Accelerators take several steps between looks. One token in twelve ends a sequence."""
    sampler = sampler_of(model("gemma3"), range(0, tiny.VOCAB, 12))
    draw, advance = np.random.RandomState(0), Lanes.advance
    prompts = [draw.randint(3, 200, draw.randint(1, 30)) for _ in range(40)]
    kinds = Decoding(20, samples=6, temperature=1.0), Decoding(9)
    monkeypatch.setattr(Lanes, "advance", lambda lanes, _: advance(lanes, unchecked))
    monkeypatch.setattr(cache, "_LARGE_LAYER", 0 if by_layer else 2**40)
    sampled, greedy = run(sampler, prompts, *kinds)

    assert {len(x) for x in tokens(sampled)} == set(range(1, 21))
    examples = [
        Example(np.int32(prompt), tuple(x.tokens for x in (*a, *b)))
        for prompt, a, b in zip(prompts, sampled, greedy, strict=True)
    ]
    for a, b, stats in zip(sampled, greedy, token_stats(sampler.model, examples, ""), strict=True):
        assert (stats[-1].target_logp >= stats[-1].rival_logp).all() and len(b[0].tokens) <= 9
        for sample, scored in zip([*a, *b], stats, strict=True):
            np.testing.assert_allclose(sample.logps, scored.target_logp, atol=1e-4)
            assert not sampler.stops[sample.tokens[:-1]].any()
    assert tokens(run(sampler, prompts[:2], kinds[0])[0]) == tokens(sampled[:2])


def test_the_last_rows_go_on_in_smaller_steps(model, monkeypatch):
    sampler, fed, step = sampler_of(model(), range(0, tiny.VOCAB, 8)), [], cache.Steps.next_logits
    prompts = np.random.RandomState(0).randint(3, 200, (16, 6))
    kind = Decoding(40, samples=8, temperature=1.0)
    (wanted,) = run(sampler, prompts, kind)
    monkeypatch.setattr(cache, "_LARGE_LAYER", 0)
    monkeypatch.setattr(cache.Steps, "next_logits", lambda *a: fed.append(a[1].size) or step(*a))
    assert tokens(run(sampler, prompts, kind)[0]) == tokens(wanted)
    assert (fed[0], fed[-1]) == (32, 16)


def test_few_lanes_stand_idle_while_others_wait(model, monkeypatch):
    """Were each batch run to its longest sequence, about a quarter of the work would be of use."""
    sampler, fed, step = sampler_of(model(), range(0, tiny.VOCAB, 8)), [], cache.Steps.next_logits

    def counted(steps, latest, held):
        fed.append(latest.size)
        return step(steps, latest, held)

    monkeypatch.setattr(cache.Steps, "next_logits", counted)
    prompts = np.random.RandomState(0).randint(3, 200, (300, 6))
    (found,) = run(sampler, prompts, Decoding(48, samples=8, temperature=1.0))
    assert sum(len(x) - 1 for x in tokens(found)) > 0.5 * sum(fed)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
@pytest.mark.parametrize(
    ("family", "count", "kind"),
    [
        ("llama3", 4, Decoding(8)),
        ("llama3", 1, Decoding(8, beams=3)),
        ("llama2", 4, Decoding(8, samples=3, temperature=1)),
        ("gemma3", 4, Decoding(8, contrastive=True)),
    ],
)
def test_each_way_of_decoding_runs_in_each_dtype(model, family, count, kind, dtype, tolerance):
    source, prompts = sampler_of(model(family), [], dtype), tiny.PROMPTS[1 : 1 + count]
    (found,) = run(source, prompts, kind)

    plain = jax.jit(functools.partial(naive.logits, source.model.spec.architecture))
    for prompt, samples in zip(prompts, found, strict=True):
        for sample in samples:
            whole = np.resize([*prompt, *sample.tokens], 48)
            logps = np.array(jax.nn.log_softmax(plain(source.model.weights, whole)))
            wanted = logps[len(prompt) - 1 + np.arange(8), sample.tokens]
            np.testing.assert_allclose(sample.logps, wanted, atol=tolerance)


def test_contrast_follows_scores_from_whole_passes(model, tmp_path):
    expert = sampler_of(model(), [])
    amateur = sampler_of(tiny.write_model(tmp_path, "llama3", seed=1)).model
    prompt, every = tiny.PROMPTS[3], tuple(np.arange(tiny.VOCAB, dtype=np.int32)[:, None])

    def logps(model, start):
        (stats,) = token_stats(model, [Example(np.int32(start), every)], "")
        return np.array([each.target_logp[0] for each in stats])

    for given, weaker, shown in ((amateur, amateur, prompt), (None, expert.model, prompt[-1:])):
        wanted = []
        for _ in range(4):
            ours, theirs = logps(expert.model, prompt + wanted), logps(weaker, shown + wanted)
            plausible = ours >= ours.max() + math.log(0.1)
            wanted.append(int(np.where(plausible, 1.5 * ours - 0.5 * theirs, -np.inf).argmax()))
        kinds = Decoding(4, contrastive=True), Decoding(4)
        found, greedy = map(tokens, run(expert._replace(amateur=given), [prompt], *kinds))
        assert found == [wanted] != greedy


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 0.6), (9, 1), (9, 0.6)])
def test_top_k_and_top_p_keep_what_transformers_keeps(golden, top_k, top_p):
    kept = decoding.truncate(jnp.array(tiny.LOGITS), top_k, top_p)
    wanted = golden("generation")["truncated"][f"{top_k},{top_p}"]
    assert np.flatnonzero(np.isfinite(kept)).tolist() == wanted


def test_draws_follow_the_distribution_across_blocks():
    probs = np.zeros(600)
    probs[[0, 7, 255, 256, 599]] = [0.1, 0.2, 0.3, 0.15, 0.25]
    keys = jax.random.split(jax.random.key(0), 10_000)
    drawn = jax.jit(jax.vmap(decoding.draw, (0, None)))(keys, jnp.log(probs))
    np.testing.assert_allclose(np.bincount(drawn, minlength=600) / len(keys), probs, atol=0.015)
