"""What a run does with its chat template: what it teaches, and what it keeps when it resumes."""

import json

import pytest

import catto_jax
from catto_jax.training import job

import tiny

# Its turns end in token 3, while the tiny models and their tokenizer end a text with token 2.
OWN_END = tiny.TEMPLATE.replace("<turn>", "<pad>").replace("</s>", "<turn>")
DROPPING = tiny.TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")


def with_verbatim_chats(model, *_):
    return model.with_encoder(model.verbatim_encoder())


def chat(*replies):
    turns = ([{"role": "assistant", "content": reply}] for reply in replies)
    return {"prompt": [{"role": "user", "content": "Q"}]} | dict(
        zip(("chosen", "rejected"), turns, strict=True)
    )


@pytest.mark.slow
@pytest.mark.parametrize("apart", [False, True], ids=["own_template", "another_tokenizer"])
def test_a_base_model_that_is_taught_chats_is_asked_so_and_stops(tmp_path, file, apart):
    start = tiny.write_model(tmp_path / "start", "qwen3", template=None if apart else OWN_END)
    other = tiny.write_model(tmp_path / "other", "llama3", template=OWN_END)
    model = catto_jax.load(start, dtype="float32", tokenizer=str(other) if apart else "")
    question = [{"question": "Q", "answer": "4"}]
    asking = {"question_template": "{question}", "max_new_tokens": 6, "temperature": 0}
    (held_out := tmp_path / "q.cfg").write_text(
        "\n".join(tiny.flags(data=file(question), **asking))
    )
    run = catto_jax.train(
        model,
        [chat("4", "5")],
        eval_data=held_out,
        output_dir=tmp_path / "run",
        **{"dpo_weight": 0, "sft_weight": 1, "calibration": "none", "batch_size": 1},
        **{"learning_rate": 0.02, "warmup_steps": 0, "max_steps": 40},
    )
    exported = catto_jax.load(tmp_path / "run/model", dtype="float32")
    assert exported.source.generation["eos_token_id"] == [2, 3]
    lines = [catto_jax.generate(each, question, **asking)[0] for each in (run.model, exported)]
    for line in [*lines, *tiny.read_jsonl(tmp_path / "run/eval/q/40.jsonl")]:
        assert (line["text"], line.get("cut")) == ("4", None)
    assert model.encoder.takes_chats == apart  # The model that was given is as it was.


def test_a_base_model_that_is_taught_plain_text_stays_one(run_flags, tmp_path):
    start = tiny.write_model(tmp_path / "start", "qwen3", template=OWN_END)
    run = catto_jax.train(**run_flags | {"model": start, "max_steps": 1})
    exported = catto_jax.load(run.folder.model)
    assert not (run.model.encoder.takes_chats or exported.encoder.takes_chats)
    assert exported.source.end_tokens == [2]


def test_a_run_from_before_format_3_goes_on_with_its_own_tokens(run_flags, tmp_path, monkeypatch):
    start = tiny.write_model(tmp_path / "start", "llama3", template=DROPPING)
    flags = run_flags | {"model": start, "train_data": [chat("<think>so</think>A", "B")] * 6}
    with monkeypatch.context() as earlier:
        earlier.setattr(job, "for_records", with_verbatim_chats)
        catto_jax.train(**flags | {"max_steps": 1})
    path = run_flags["output_dir"] / "run.json"
    record = json.loads(path.read_text())
    del record["verbatim_chats"]
    path.write_text(json.dumps(record))
    with pytest.raises(catto_jax.UserError, match="as tokens"):  # Today's runs keep the thought.
        catto_jax.train(**flags | {"max_steps": 2})

    path.write_text(json.dumps(record | {"format_version": 2}))
    for steps in (2, 3):  # The first writes the record anew.
        run = catto_jax.train(**flags | {"max_steps": steps})
        assert len(run.history) == steps and not run.model.encoder.verbatim


@pytest.mark.slow
def test_a_sweep_from_before_format_3_takes_no_new_run_on_other_tokens(
    catto, run_flags, file, tmp_path, monkeypatch
):
    start = tiny.write_model(tmp_path / "start", "llama3", template=DROPPING)
    rows = file([chat("<think>so</think>A", "B")] * 6)
    flags = run_flags | {"model": start, "train_data": rows, "max_steps": 1}
    with monkeypatch.context() as earlier:
        earlier.setattr(job, "for_records", with_verbatim_chats)
        catto("sweep", **flags, grid="seed=0")
    assert "gave other tokens" in catto.refusal("sweep", **flags, grid="seed=0,1")
    assert catto("sweep", **flags, grid="seed=0")["finished"] == 1
