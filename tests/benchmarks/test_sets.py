"""What an entry of --eval_data means."""

import pytest

import catto_jax
from catto_jax.inference.set_names import as_sets
from catto_jax.inference.sets import read_set
from catto_jax.runtime.errors import UserError

import tiny

SUMS = [{"question": f"{i} + 10?", "answer": str(i + 10)} for i in range(6)]


def resolve_sets(entries, defaults=()):
    named = as_sets(entries, "eval_data")
    return {each.name: read_set(each.name, each.definition, dict(defaults)) for each in named}


@pytest.fixture(autouse=True)
def _files(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file(tiny.random_questions(6), "q.jsonl")
    file(SUMS, "sums.jsonl")
    file([{"question": "Q", "opts": ["x", "y"], "answer": "B"}], "unread.jsonl")
    file([{"question": "Q", "choices": ["x", "y"]}], "unanswered.jsonl")


def test_only_a_plain_source_takes_the_defaults(tmp_path):
    (tmp_path / "own.cfg").write_text("--data=q.jsonl\n--cape\n")
    defaults = {"answer_by": "text", "learning_rate": 1.0}
    sets = resolve_sets(["q.jsonl[:2]", "own.cfg", "open=sums.jsonl"], defaults)
    assert {name: (each.generates, each.keywords) for name, each in sets.items()} == {
        "q": (False, {"answer_by": "text"}),
        "own": (False, {"cape": True}),
        "open": (True, {}),
    }
    assert sets["q"].data == f"{tmp_path}/q.jsonl[:2]"


def test_a_flag_file_finds_data_beside_itself_and_takes_a_slice(tmp_path):
    (folder := tmp_path / "sets").mkdir()
    tiny.write_jsonl(folder / "near.jsonl", SUMS)
    (folder / "a.cfg").write_text("--data=near.jsonl[2:]\n--shots=1\n--shot_data=sums.jsonl\n")
    (found,) = resolve_sets(["sets/a.cfg[:2]"]).values()
    assert [question.id for question in found.content.records] == [2, 3]
    assert found.keywords["shot_data"] == str(tmp_path / "sums.jsonl")


def test_a_flag_of_generate_has_options_answered_in_words(tmp_path):
    (tmp_path / "a.cfg").write_text("--data=q.jsonl\n--temperature=0\n")
    assert resolve_sets(["a.cfg"])["a"].generates


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data=gone.jsonl", "gone.jsonl does not exist"),
        ("--cape", "no `data`"),
        ("--data=q.jsonl[6:]", "empty slice"),
        ("--data=q.jsonl --shot=2", "Did you mean `shots`"),
        ("--data=q.jsonl --model=other", "`model` does not say how a set is read"),
        ("--data=q.jsonl --length_norm=tokens", "needs `answer_by='text'`"),
        ("--data=q.jsonl --cape --grade=exact", "Keep one kind"),
        ("--data=q.jsonl --shots=9 --shot_data=q.jsonl", "only 5 other"),
        ("--data=q.jsonl --answer_cue=A:", "`plain=True`"),
        ("--data=sums.jsonl --max_length=9", "lists none"),
        ("--data=sums.jsonl --answer_pattern=(", "`answer_pattern`"),
        ("--data=unread.jsonl", "look like labels"),
        ("--data=unanswered.jsonl", "no 'answer'"),
        ("--data=@mmul", "Did you mean @mmlu"),
        ("--data=@mmlu:gone", "gone does not exist"),
        ("--data=@hellaswag:q.jsonl", "line 1: not a row of @hellaswag"),
    ],
)
def test_a_bad_set_is_refused_by_its_name(tmp_path, flags, message):
    (tmp_path / "a.cfg").write_text(flags.replace(" ", "\n"))
    with pytest.raises(UserError, match=f"^The set 'bad': .*{message}"):
        resolve_sets(["q.jsonl", "bad=a.cfg"])


def test_a_batch_size_does_not_turn_scoring_into_generating(tmp_path):
    (tmp_path / "a.cfg").write_text("--data=q.jsonl\n--batch_size=4\n")
    (tmp_path / "b.cfg").write_text("--data=sums.jsonl\n--batch_size=4\n")
    assert resolve_sets(["b.cfg"])["b"].generates
    with pytest.raises(UserError, match="`batch_size` is for generating answers"):
        resolve_sets(["a.cfg"])


def test_flags_that_were_pasted_from_a_shell(tmp_path):
    (tmp_path / "a.cfg").write_text("--data=q.jsonl \\\n--question_template='{question}' \\\n")
    assert resolve_sets(["a.cfg"])["a"].keywords == {"question_template": "{question}"}


def test_a_set_is_asked_with_its_own_settings_though_no_file_could_hold_them(model):
    loaded = catto_jax.load(model(), dtype="float32")
    own = {"grade": lambda question, reply: question.id % 2 == 0, "max_new_tokens": 2}
    found = read_set("a", {"data": SUMS, **own})
    sampled = found.with_settings(num_samples=2)
    assert sampled.content_key != found.content_key
    lines = sampled.predict(loaded)
    assert lines == catto_jax.generate(loaded, SUMS, **own, num_samples=2)
    assert [line["correct"] for line in lines] == [True, False] * 3
