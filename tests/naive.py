"""The slow, obvious computation: one sequence at a time, whole attention maps and whole logits.

It shares no code with the package but the parsed config, and is itself held to transformers.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax


def logits(arch, weights, tokens, lora_scale=0.0):
    def norm(x, scale):
        x = x / jnp.sqrt((x**2).mean(-1, keepdims=True) + arch.norm_eps)
        return x * jnp.broadcast_to(arch.norm_offset + scale, x.shape)

    def cap(x, limit):
        return limit * jnp.tanh(x / limit) if limit else x

    n = len(tokens)
    back = np.arange(n)[:, None] - np.arange(n)[None]
    x = weights["embed_tokens.weight"][jnp.asarray(tokens)] * arch.embed_scale
    for layer, window in enumerate(arch.windows):
        w = {k[7:]: v[layer] for k, v in weights.items() if k.startswith("layers.")}

        def linear(name, x, w=w):
            matrix = w[f"{name}.weight"]
            if lora_scale:
                matrix = matrix + lora_scale * w[f"{name}.lora_b"] @ w[f"{name}.lora_a"]
            return x @ matrix.T + (w[f"{name}.bias"][None] if f"{name}.bias" in w else 0)

        def rope(x, layer=layer):
            turn = np.exp(1j * np.outer(np.arange(n), arch.rope_frequencies[layer]))[:, None]
            turned = jax.lax.complex(*jnp.split(x, 2, axis=-1)) * turn.astype(np.complex64)
            return jnp.concatenate([turned.real, turned.imag], axis=-1)

        h = norm(x, w["input_layernorm.weight"])
        q, k, v = (linear(f"self_attn.{c}_proj", h).reshape(n, -1, arch.head_size) for c in "qkv")
        if arch.qk_norms:
            q, k = norm(q, w["self_attn.q_norm.weight"]), norm(k, w["self_attn.k_norm.weight"])
        k, v = (jnp.repeat(a, arch.heads // arch.kv_heads, axis=1) for a in (rope(k), v))
        scores = cap(jnp.einsum("qhd,khd->hqk", rope(q), k) * arch.query_scale, arch.attention_cap)
        scores = jnp.where(((back >= 0) & (back < (window or n)))[None], scores, -jnp.inf)
        mixed = jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), v).reshape(n, -1)
        h = linear("self_attn.o_proj", mixed)

        after = w["post_attention_layernorm.weight"]
        x += norm(h, after) if arch.output_norms else h
        h = norm(x, w["pre_feedforward_layernorm.weight"] if arch.output_norms else after)
        act = jax.nn.silu if arch.activation == "silu" else jax.nn.gelu
        h = linear("mlp.down_proj", act(linear("mlp.gate_proj", h)) * linear("mlp.up_proj", h))
        x += norm(h, w["post_feedforward_layernorm.weight"]) if arch.output_norms else h
    head = weights.get("lm_head.weight", weights["embed_tokens.weight"])
    return cap(norm(x, weights["norm.weight"]) @ head.T, arch.logit_cap)


def from_logits(scores, tokens, chosen, options):
    """Each token's log-probability and its calibration term."""
    p, one_hot = jax.nn.softmax(scores), jax.nn.one_hot(np.asarray(tokens), scores.shape[-1])
    margin = (p * one_hot).sum(-1) - (p * (1 - one_hot)).max(-1)
    z = jax.nn.sigmoid(options.margin_scale * margin)
    z = jax.lax.stop_gradient(z) if options.stop_surrogate_gradient else z
    c, t = p.max(-1), z if chosen else 1 - z
    terms = {
        "none": 0 * c,
        "absolute": jnp.abs(c - t),
        "expected": t * (1 - c) + (1 - t) * c,
        "brier": ((p - one_hot) ** 2).sum(-1) * float(chosen),
        "bce": -jnp.log(jnp.where(margin > 0, c, 1 - c)) * float(chosen),
    }
    return (jax.nn.log_softmax(scores) * one_hot).sum(-1), terms[options.calibration]


def loss(arch, weights, pairs, reference, answers, options, lora_scale=0.0):
    """Every term but RCFT's, as a mean over pairs or tokens. `answers` slices each response."""
    sequences = [[*pair.prompt, *tokens] for pair in pairs for tokens in pair.responses]
    # One width and a vmap keep the compile short. No token sees what is added after it.
    width = max(map(len, sequences))
    padded = jnp.array([s + [5] * (width - len(s)) for s in sequences])
    scores = iter(jax.vmap(lambda row: logits(arch, weights, row, lora_scale))(padded))
    total, entropies = 0, []
    for pair, ref, spans in zip(pairs, reference, answers, strict=True):
        of_c, of_r = spans if options.answer_tokens_only else (slice(None),) * 2
        own = [next(scores)[len(pair.prompt) - 1 :][: len(r)] for r in pair.responses]
        (chosen, term_c), (rejected, term_r) = (
            from_logits(own[i], r, i == 0, options) for i, r in enumerate(pair.responses)
        )
        labels = jax.nn.one_hot(pair.responses[0], arch.vocab_size)
        labels = optax.smooth_labels(labels, options.sft_smoothing)
        entropies.append(optax.softmax_cross_entropy(own[0], labels)[of_c])
        ref_chosen, ref_rejected = np.split(ref, [len(chosen)])
        ratio = jnp.exp(ref_chosen) / jnp.exp(chosen)
        total += options.kl_weight * (ratio - 1 - jnp.log(ratio))[of_c].mean()
        margin = (chosen.sum() - ref_chosen.sum()) - (rejected.sum() - ref_rejected.sum())
        total -= options.dpo_weight * jax.nn.log_sigmoid(options.beta * margin)
        total += (
            options.calibration_weight * options.calibration_chosen_weight * term_c[of_c].mean()
        )
        total += (
            options.calibration_weight * options.calibration_rejected_weight * term_r[of_r].mean()
        )
    return total / len(pairs) + options.sft_weight * jnp.concatenate(entropies).mean()
