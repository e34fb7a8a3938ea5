import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from catto_jax.cli.main import COMMANDS, main
from catto_jax.runtime import flag_files

import tiny
from surface import parse_flags

NEEDED = tiny.flags(model="m", train_data="d", output_dir="o")
CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("*.cfg"))


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_an_example_that_parses(command, capsys):
    assert main([command, "--help"]) == 0
    example = COMMANDS[command].example
    assert example in capsys.readouterr().out
    parse_flags(command, example.split())


def test_help_does_not_import_jax():
    script = "import sys; from catto_jax.cli.main import main; main(['train', '--help']); "
    done = subprocess.run([sys.executable, "-c", script + "sys.exit('jax' in sys.modules)"])
    assert done.returncode == 0


def test_the_real_process_prints_one_json_result(tmp_path):
    predictions = tiny.write_jsonl(tmp_path / "p.jsonl", [{"probs": [0.2, 0.8], "label": 1}])
    command = [sys.executable, "-m", "catto_jax", "evaluate", "--predictions", str(predictions)]
    env = {name: value for name, value in os.environ.items() if name != "GLIBC_TUNABLES"}
    env["JAX_COMPILATION_CACHE_DIR"] = ""  # JAX warns of an entry that another test is writing.
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (json.loads(done.stdout)["accuracy"], done.stderr) == (1, "")


@pytest.mark.parametrize(
    ("argument", "named"),
    [
        ("--learning-rate=1", "Did you mean --learning_rate?"),
        ("--BETA=1", "Did you mean --beta?"),
        ("--beta=high", "--beta=high"),
        ("--beta=nan", "a finite number"),
        ("--batch_size=0", "at least 1"),
        ("--calibration=catto", "one of none, absolute, expected, brier"),
        ("--model=", "--model is required"),
        ("pairs.jsonl", "Unexpected argument"),
        ("--flagfile=absent.cfg", "is not a file"),
    ],
)
def test_a_bad_flag_gets_one_message(catto, argument, named):
    assert named in catto.refusal("train", *NEEDED, argument)


def test_flag_files_as_people_save_them(tmp_path):
    path = tmp_path / "a.cfg"
    path.write_bytes(
        b"\xef\xbb\xbf--beta = 0.3\r\n\r\n# why\r\n--Choices='a, B'\r\n--seed 4\r\n--NOSHUFFLE"
    )
    options = parse_flags("train", [*NEEDED, "--beta=9", f"--flagfile={path}", "--seed=5"])
    assert (options.beta, options.choices, options.seed, options.shuffle) == (0.3, "a, B", 5, False)


def test_saved_flags_read_back_unchanged(tmp_path):
    odd = {"question_template": " {question} # ", "choices": '"a,b"', "eval_data": "a=x y,b=z"}
    options = parse_flags("train", NEEDED + tiny.flags(**odd))
    (tmp_path / "a.cfg").write_text(flag_files.render(options))
    assert parse_flags("train", [f"--flagfile={tmp_path / 'a.cfg'}"]) == options


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)
def test_each_config_parses(path):
    kind = name if (name := path.stem.partition("_")[0]) in COMMANDS else "train"
    options = parse_flags(kind, [*NEEDED, "--eval_data=e", f"--flagfile={path}"])
    # The paper's settings are the defaults, and every other file changes something.
    assert (options == parse_flags(kind, [*NEEDED, "--eval_data=e"])) == (path.name == "catto.cfg")


def test_a_comment_after_a_flag_is_no_part_of_it(tmp_path):
    path = tmp_path / "f.cfg"
    path.write_text("--model=m  # ours\n--train_data='a # b' # quoted\n--output_dir=#1\n")
    options = parse_flags("train", [f"--flagfile={path}"])
    assert (options.model, options.train_data, options.output_dir) == ("m", "a # b", "#1")
    path.write_text(flag_files.render(options))
    assert parse_flags("train", [f"--flagfile={path}"]) == options
