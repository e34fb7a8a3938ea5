import jax
import pytest

from catto_jax.training import step

import tiny


def test_the_figures_of_an_update_by_hand(catto, run_flags, file):
    # One token a character: 4 of prompt with BOS, then 3 and 2 with EOS, which takes no slot.
    pairs = file([{"prompt": "abc", "chosen": "xy", "rejected": "z"}])
    catto("train", **run_flags | {"train_data": pairs, "batch_size": 1, "peak_tflops": 2})
    first, second, *_ = tiny.read_jsonl(run_flags["output_dir"] / "metrics.jsonl")
    assert (first["tokens"], first["padding"]) == (9, 1 - 7 / 64)
    layers = tiny.LAYERS * tiny.HIDDEN * (3 * tiny.HIDDEN + 3 * tiny.MLP)
    products = 7 * layers + 5 * tiny.VOCAB * tiny.HIDDEN
    for line, per_weight in ((first, 8), (second, 6)):  # The reference runs once.
        assert line["tokens_per_second"] == pytest.approx(9 * line["pairs_per_second"])
        wanted = per_weight * products * line["pairs_per_second"] / 2e12
        assert line["utilisation"] == pytest.approx(wanted)


def test_the_update_compiles_once_however_many_passes_it_takes(catto, run_flags):
    compiled = []

    def note(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(details["fun_name"])

    step.compiled_gradients.cache_clear()
    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        catto("train", **run_flags | {"row_length": 64, "batch_size": 5, "max_steps": 8})
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert len(set(tiny.logged(run_flags["output_dir"], "passes"))) > 1
    assert compiled.count("jit(accumulate)") == 1 and compiled.count("jit(apply)") <= 1
