"""A local model that thinks of 7, and then answers 4."""

import pytest

import catto_jax

import tiny

OPENING = tiny.TEMPLATE.replace("<turn>a\n{% endif %}", "<turn>a\n<think>{% endif %}")
STEPS = {"\n": ["<think>"], "<think>": "7", "7": ["</think>"], "</think>": "4", "4": ["</s>"]}


@pytest.mark.parametrize("special", [(), ("<think>", "</think>")], ids=["ordinary", "special"])
@pytest.mark.parametrize("template", [OPENING, tiny.TEMPLATE], ids=["in_prompt", "in_reply"])
def test_a_thought_is_never_the_answer(tmp_path, template, special):
    model = catto_jax.load(tiny.write_reciter(tmp_path, STEPS, template, special), dtype="float32")

    def answer(tokens):
        rows = [{"question": "2 + 2?", "answer": "4"}]
        (line,) = catto_jax.generate(model, rows, temperature=0, max_new_tokens=tokens)
        return line["answer"], line["correct"]

    assert answer(6) == ("4", True)
    assert answer(1 if template is OPENING else 2) == (None, False)  # Cut after the 7.
