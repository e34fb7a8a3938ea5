"""Chat templates and tokenizers that behave as Qwen's and Mistral's do."""

import json

import pytest

from catto_jax.data.tokens import Encoder, Exchange
from catto_jax.models.hub import load_tokenizer

import tiny

# The last reply always has a thought, empty or not. A prompt gets an empty one only if told to.
THINKING = (
    "{% for m in messages %}<turn>{{ m.role[0] }}:"
    "{% if loop.last and m.role == 'assistant' and '}' not in m.content %}{}{% endif %}"
    "{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>a:"
    "{% if enable_thinking is false %}{}{% endif %}{% endif %}"
)
# The system text is written only in a user's turn that ends the conversation.
LATE_SYSTEM = (
    "<s>{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}["
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
    "{{ m.content }}]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


def texts(folder, exchange):
    """The prompt for sampling, and the prompt and responses for training or scoring."""
    encoder = Encoder(load_tokenizer(str(folder)))
    (alone,), (example,) = encoder.prompts([exchange]), encoder.encode([exchange])
    return [encoder.tokenizer.decode(each) for each in (alone, example.prompt, *example.responses)]


@pytest.mark.parametrize(
    ("chosen", "args", "wanted"),
    [
        ("A", {}, ["{}", "{}", "A</s>", "B</s>"]),
        ("{so}A", {}, ["{}", "{", "so}A</s>", "}B</s>"]),
        ("{so}A", {"enable_thinking": True}, ["", "", "{so}A</s>", "{}B</s>"]),
    ],
)
def test_a_thought_is_closed_unless_the_row_has_one(tmp_path, chosen, args, wanted):
    tiny.write_model(tmp_path, "qwen3", template=THINKING)
    found = texts(tmp_path, Exchange(turns(("user", "Q")), (chosen, "B"), args, ""))
    opening = "<turn>u:Q</s><turn>a:"
    assert found == [opening + wanted[0], opening + wanted[1], *wanted[2:]]


@pytest.mark.parametrize(
    ("history", "written"), [((), ""), ((("user", "Hi"), ("assistant", "Yes")), "[Hi]Yes</s>")]
)
def test_system_text_stays_when_a_reply_follows(tmp_path, history, written):
    tiny.write_model(tmp_path, "mistral", template=LATE_SYSTEM)
    prompt = turns(("system", "S"), *history, ("user", "Q"))
    wanted = f"<s>{written}[S\n\nQ]"
    assert texts(tmp_path, Exchange(prompt, "AB", {}, "")) == [wanted, wanted, "A</s>", "B</s>"]


@pytest.mark.parametrize(("prompt", "opening"), [("Q:", "Q:"), ("", "</s>")])
def test_without_a_bos_only_an_empty_prompt_gets_a_token_before_it(tmp_path, prompt, opening):
    tiny.write_model(tmp_path, "qwen2")
    for name, field in (("tokenizer", "post_processor"), ("tokenizer_config", "bos_token")):
        path = tmp_path / f"{name}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {field: None}))
    assert texts(tmp_path, Exchange(prompt, "AB", {}, "")) == [opening, opening, "A</s>", "B</s>"]


def test_a_sampled_token_that_the_tokenizer_lacks_writes_nothing(model):
    encoder = Encoder(load_tokenizer(str(model("qwen3"))))
    assert len(encoder.tokenizer) < tiny.VOCAB
    a, b = encoder.tokenizer.convert_tokens_to_ids(["a", "b"])
    assert encoder.spell([a, tiny.VOCAB - 1, b]) == ("ab", [1, 1, 2])
