"""A setting is a keyword below the command line, and a flag on it."""

import re
from pathlib import Path

import pytest

import catto_jax
from catto_jax.cli.flags import spelled

import surface
import tiny

SOURCE = Path(catto_jax.__file__).parent


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("Try `remat='always'`, or `max_length`.", "Try --remat=always, or --max_length."),
        ("`shuffle=False`, `plain=True`, `beta=0.1`", "--noshuffle, --plain, --beta=0.1"),
        ("`choices='no, yes'`", "--choices='no, yes'"),
        (
            "`columns='ignore=price($)'`, `columns='a=b'`",
            "--columns='ignore=price($)', --columns=a=b",
        ),
        ("The model's `beta`, and the rows' `seed`.", "The model's --beta, and the rows' --seed."),
        ("The answer 'call it with `data`' is bad. Use the `repo_type` argument.", None),
        ("Fit one with `catto calibrate`, not `score`.", None),
    ],
)
def test_a_message_is_shown_with_flags(message, shown):
    assert spelled(message) == (shown or message)


def test_nothing_below_the_command_line_spells_a_flag():
    names = "|".join({name for flags in surface.flags().values() for name in flags})
    flag = re.compile(rf"--(no)?({names}|flagfile)\b|--\{{")
    below = (path for path in SOURCE.rglob("*.py") if path.parent.name != "cli")
    found = [(path.name, hit[0]) for path in below for hit in flag.finditer(path.read_text())]
    assert found == []


@pytest.mark.parametrize(
    ("keywords", "in_python", "in_a_command"),
    [
        ({"batch_size": 0}, "`batch_size=0` is not", "--batch_size=0 is not"),
        ({"lora_layers": 1}, "Also give `lora_rank`", "Also give --lora_rank"),
        ({"held_out_share": 0.001}, "`held_out_share=0.001` holds", "--held_out_share=0.001 holds"),
    ],
)
def test_one_error_names_the_keyword_or_the_flag(
    catto, run_flags, keywords, in_python, in_a_command
):
    with pytest.raises(catto_jax.UserError) as raised:
        catto_jax.train(**run_flags | keywords)
    assert in_python in str(raised.value) and "--" not in str(raised.value).replace(
        str(run_flags["train_data"]), ""
    )
    message = catto.refusal("train", **run_flags | keywords)
    assert in_a_command in message and "`" not in message


def test_a_logged_warning_names_the_flag(catto, run_flags):
    sft = {"dpo_weight": 0, "calibration": "none", "sft_weight": 1, "max_steps": 1}
    catto("train", *tiny.flags(reference_model="unused"), **run_flags | sft)
    assert "--reference_model is not used" in catto.log
