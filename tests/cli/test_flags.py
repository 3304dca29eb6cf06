import subprocess
import sys

import pytest

from predictor.arguments import ModelArgument, PredictorArgument
from predictor.cli.example import example_defaults
from predictor.cli.flags import parse_flags
from predictor.cli.main import main
from predictor.options.declaration import options_of


def parse(*words):
    return parse_flags(words, "predictor", "", PredictorArgument, ModelArgument)


def test_paddlenlps_documented_command_line():
    words = (
        "--model_name_or_path M --inference_model --dtype float16 --speculate_method "
        "inference_with_reference --speculate_max_draft_token_num 5 --speculate_max_ngram_size 2"
    )
    assert parse(*words.split()).build(PredictorArgument) == PredictorArgument(
        model_name_or_path="M",
        inference_model=True,
        dtype="float16",
        speculate_method="inference_with_reference",
        speculate_max_draft_token_num=5,
        speculate_max_ngram_size=2,
    )


@pytest.mark.parametrize(
    ("spellings", "meaning"), [("yes TRUE t Y 1", True), ("no False F n 0", False)], ids=["true", "false"]
)
def test_boolean_spellings(spellings, meaning):
    for spelling in spellings.split():
        assert parse("--block_attn", spelling, f"--resume={spelling}").values == {
            "block_attn": meaning,
            "resume": meaning,
        }


def test_values_may_start_with_dashes_and_stop_repeats():
    given = parse("--stop", "---", "--stop", "--", "--stop=--x=1", "--presence-penalty", "-1e-3")
    assert given.values == {"stop": ("---", "--", "--x=1"), "presence_penalty": -0.001}


def test_flags_override_the_config_which_overrides_a_commands_defaults(tmp_path):
    (tmp_path / "c.yaml").write_text("top_k: 1\nmax_length: 2\nstop: [a]\noutput_file: o")
    given = parse("--top_k", "0", "--config", str(tmp_path / "c.yaml"), "--stop", "b")
    arguments = given.build(PredictorArgument, max_length=3, seed=4)
    assert (arguments.top_k, arguments.max_length, arguments.stop, arguments.seed) == (0, 2, ("b",), 4)
    assert given.build(ModelArgument).output_file == "o"


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--temprature 1", "unknown flag --temprature; did you mean --temperature?"),
        ("--model=M", "unknown flag --model; did you mean --model_name_or_path?"),
        ("--max_len 3", "unknown flag --max_len; did you mean --max_length?"),
        ("-z", "unknown flag -z; see `predictor --help`"),
        ("--top_p 2", "--top_p must be a number from 0 to 1, not '2'"),
        ("--top_k --seed 1", "--top_k needs a value"),
        ("--prompt two words", "'words' belongs to no flag"),
        ("--decode_strategy beam_search", "--decode_strategy beam_search is not supported"),
        ("--prompt a --data_file b", "both a prompt and a data_file"),
        ("--prompt a --resume", "--resume goes on with a data file"),
        ("--config absent.yaml", "cannot read config file absent.yaml"),
        ("predcit", "unknown command 'predcit'; did you mean predict?"),
        ("--\x1b[2J", "unknown flag --\\x1b[2J"),
    ],
)
def test_a_bad_command_line_gets_one_line(capsys, words, complaint):
    assert main(words.split()) == 1
    out, err = capsys.readouterr()
    assert out == ""
    assert err.startswith(f"predictor: error: {complaint}")
    assert err.count("\n") == 1


def test_help_lists_every_option(capsys):
    assert main(["predict", "--help"]) == 0
    out = capsys.readouterr().out
    assert [name for name in options_of(PredictorArgument, ModelArgument) if f"--{name} " not in out] == []


def test_help_and_bad_input_do_not_wait_for_paddle():
    script = (
        "import sys; from predictor.cli.main import main\n"
        "codes = [main(['--help']), main(['--nope']), main(['--data_file', 'absent.jsonl'])]\n"
        "print(codes, 'paddle' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[-1] == "[0, 1, 1] False"


def test_the_example_voids_no_flag_of_the_users():
    assert example_defaults({})["decode_strategy"] == "greedy_search"
    assert "decode_strategy" not in example_defaults({"temperature": 0.5})
    assert example_defaults({"speculate_method": "none"}) == {"decode_strategy": "greedy_search"}
