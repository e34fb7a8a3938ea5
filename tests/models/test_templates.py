"""Chat templates and tokenizers that behave as Qwen's, Mistral's and DeepSeek's do."""

import json

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from catto_jax.data import examples
from catto_jax.data.records import Pair
from catto_jax.data.tokens import Encoder, Exchange
from catto_jax.models.hub import is_mended, load_tokenizer
from catto_jax.runtime.errors import UserError
from catto_jax.store import NO_STORE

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


ROLES = "{% for m in messages %}<turn>{{ m.role[0] }}:"
ANSWER = "{{ m.content.split('</think>')[-1] }}</s>{% endfor %}"
CUE = "{% if add_generation_prompt %}<turn>a:"
EMPTY = "<think>\n\n</think>\n\n"
# A reply that has no thought is written after an empty one.
PADDED = (
    f"{ROLES}{{% if m.role == 'assistant' and '</think>' not in m.content %}}"
    f"{{{{ {EMPTY!r} }}}}{{% endif %}}{{{{ m.content }}}}</s>{{% endfor %}}"
)
TEMPLATES = {
    "drops_and_opens": f"{ROLES}{ANSWER}{CUE}<think>\n{{% endif %}}",  # As DeepSeek-R1's.
    "drops": f"{ROLES}{ANSWER}{CUE}{{% endif %}}",
    "always_thinks": f"{PADDED}{CUE}<think>\n{{% endif %}}",  # As those of Qwen3-2507.
    "never_thinks": f"{PADDED}{CUE}{{% endif %}}",
    "knows_no_thoughts": f"{ROLES}{{{{ m.content }}}}</s>{{% endfor %}}{CUE}{{% endif %}}",
}
ASKED = "<turn>u:Q</s><turn>a:"


def chat(folder, template, *responses, **args):
    tiny.write_tokenizer(folder, TEMPLATES.get(template, template))
    return texts(folder, Exchange(turns(("user", "Q")), responses, args, "row 1"))


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("field", ["", "reasoning_content", "reasoning", "thinking"])
def test_a_thought_is_trained_on_whatever_the_template_does(tmp_path, template, field):
    def reply(thought):  # The answer holds the thought's words, so finding them proves nothing.
        if field:
            return [{"role": "assistant", "content": "so or no", field: thought}]
        return f"<think>\n{thought}\n</think>\n\nso or no"

    sampled, prompt, *responses = chat(tmp_path, template, reply("so"), reply("no"))
    assert prompt == sampled
    assert [prompt + each for each in responses] == [
        f"{ASKED}<think>\n{thought}\n</think>\n\nso or no</s>" for thought in ("so", "no")
    ]


def test_a_thought_that_was_sampled_without_its_opening_tag_is_kept(tmp_path):
    _, *found = chat(tmp_path, "drops_and_opens", "so</think>A", "B")
    assert found == [f"{ASKED}<think>\n", "so</think>A</s>", "\n</think>\n\nB</s>"]


@pytest.mark.parametrize(
    ("template", "sampled", "scored"),
    [
        ("drops_and_opens", "<think>\n", EMPTY),
        ("always_thinks", "<think>\n", EMPTY),
        ("never_thinks", "", ""),
        (f"{ROLES}{ANSWER}{CUE}[THINK]{{% endif %}}", "[THINK]", "[THINK][/THINK]"),
    ],
)
def test_a_letter_is_the_first_token_scored_and_in_no_thought(tmp_path, template, sampled, scored):
    assert chat(tmp_path, template, *"AB") == [ASKED + sampled, ASKED + scored, "A</s>", "B</s>"]


def test_with_thinking_on_the_end_of_an_empty_thought_is_a_target(tmp_path):
    _, *found = chat(tmp_path, "drops_and_opens", "A", enable_thinking=True)
    assert found == [f"{ASKED}<think>\n", "\n</think>\n\nA</s>"]


def test_text_that_cannot_be_kept_is_counted_or_refused(tmp_path):
    tiny.write_tokenizer(tmp_path, TEMPLATES["drops"])
    encoder = Encoder(load_tokenizer(str(tmp_path)))
    rows = [
        Pair(i, f"row {i}", turns(("user", "Q")), reply, None)
        for i, first in enumerate(["A", "<think>so</think>A"])
        for reply in [turns(("assistant", first), ("user", "And?"), ("assistant", "B"))]
    ]
    kept, tally = examples.usable_pairs("", rows, encoder, 99, NO_STORE, 0)
    assert (len(kept), tally.places) == (1, {examples.TOOLS_UNWRITTEN: ["row 1"]})
    with pytest.raises(UserError, match=r"row 1: .* does not write all of a response"):
        chat(tmp_path, "{{ messages[0].content }}:", "A")


def test_the_shared_case_of_thoughts_gives_two_different_pairs(tmp_path, shared_data):
    tiny.write_tokenizer(tmp_path, TEMPLATES["drops_and_opens"])
    for row in tiny.read_jsonl(shared_data.parent / "cases/thoughts.jsonl"):
        replies = row["chosen"], row["rejected"]
        _, _, *found = texts(tmp_path, Exchange(row["prompt"], replies, {}, ""))
        assert found == [r[0]["content"].removeprefix("<think>\n") + "</s>" for r in replies]


@pytest.mark.parametrize(
    "clock", ["{{ strftime_now('%Y-%m-%d') }}", "{% set f = '%Y-%m-%d' %}{{ strftime_now(f) }}"]
)
def test_a_template_is_given_the_same_date_every_day(tmp_path, clock):
    sampled, prompt, _ = chat(tmp_path, clock + TEMPLATES["drops"], "A")
    assert sampled == prompt == f"2024-07-26{ASKED}"


def test_a_verbatim_encoder_gives_what_the_template_writes(tmp_path):
    tiny.write_tokenizer(tmp_path, TEMPLATES["drops_and_opens"])
    tokenizer = load_tokenizer(str(tmp_path), verbatim=True)
    exchange = Exchange(turns(("user", "Q")), ["<think>so</think>A", "B"], {}, "")
    (example,) = Encoder(tokenizer, verbatim=True).encode([exchange])
    found = [tokenizer.decode(each) for each in (example.prompt, *example.responses)]
    assert found == [ASKED, "A</s>", "B</s>"]


def test_an_older_mistral_tokenizer_splits_text_as_in_training(tmp_path):
    """Tekken parts words where their case changes. The published pattern did not."""
    tiny.write_model(tmp_path, "mistral", transformers_version="4.48.0")
    tokenizer = Tokenizer.from_file(path := str(tmp_path / "tokenizer.json"))
    words = ["camel", "Case", "camelCase", *(f"w{i}" for i in range(100_000))]
    tokenizer.model = models.WordLevel({w: i for i, w in enumerate(tiny.SPECIAL + words)}, "w0")
    published = pre_tokenizers.Split(Regex(r"\p{L}+"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([published, pre_tokenizers.Digits()])
    tokenizer.save(path)
    assert load_tokenizer(str(tmp_path), verbatim=True).tokenize("camelCase") == ["camelCase"]
    mended = load_tokenizer(str(tmp_path))
    assert mended.tokenize("camelCase") == ["camel", "Case"]
    assert is_mended(mended) and not is_mended(load_tokenizer(str(tmp_path), verbatim=True))
    mended.save_pretrained(tmp_path / "saved")
    assert load_tokenizer(str(tmp_path / "saved")).tokenize("camelCase") == ["camel", "Case"]


def test_a_large_sentencepiece_vocabulary_is_not_taken_for_tekken(tmp_path):
    tiny.write_model(tmp_path, "mistral", transformers_version="4.48.0")
    pieces = [*tiny.SPECIAL, "▁", "a", "▁a", *(f"w{i}" for i in range(100_000))]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(str(tmp_path)).tokenize("a a") == ["▁a", "▁a"]


# As the larger Gemma 4 models': a prompt ends with an empty thought, and a reply has none.
GEMMA_4 = (
    "{{ bos_token }}{% for m in messages %}<|turn>{{ m.content.split('<channel|>')[-1] }}</s>"
    "{% endfor %}{% if add_generation_prompt %}<|turn>"
    "{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}{% endif %}"
)


def test_gemma_4_is_scored_after_the_prompt_that_it_samples_from(tmp_path):
    prompt = "<s><|turn>Q</s><|turn><|channel>thought\n<channel|>"
    assert chat(tmp_path, GEMMA_4, "A", "B") == [prompt, prompt, "A</s>", "B</s>"]
    replies = ([{"role": "assistant", "content": "A", "reasoning": x}] for x in ("so", "no"))
    _, prompt, *found = chat(tmp_path, GEMMA_4, *replies, enable_thinking=True)
    assert prompt == "<s><|turn>Q</s><|turn>"
    assert found == [f"<|channel>thought\n{x}\n<channel|>A</s>" for x in ("so", "no")]


def test_gemma_4_gets_its_bos_in_plain_text_too(tmp_path):
    tiny.write_tokenizer(tmp_path, GEMMA_4)
    path = tmp_path / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"post_processor": None}))
    assert texts(tmp_path, Exchange("Q:", "A", {}, "")) == ["<s>Q:", "<s>Q:", "A</s>"]
