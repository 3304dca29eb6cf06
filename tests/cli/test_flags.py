import subprocess
import sys

import pytest

from predictor.arguments import REQUEST_OPTIONS, ModelArgument, PredictorArgument
from predictor.cli.example import example_defaults
from predictor.cli.flags import parse_flags
from predictor.cli.main import main
from predictor.cluster.arguments import RayDataArgument
from predictor.errors import PredictorError
from predictor.options.declaration import options_of, refuse_unknown
from predictor.options.foreign_names import OUR_NAMES, SHORT_FLAGS
from predictor.options.text_files import TextFiles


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
        ("--max_tokens 3", "unknown flag --max_tokens; did you mean --max_length?"),
        ("--max-model-len 3", "unknown flag --max-model-len; did you mean --total_max_length?"),
        ("--repeat-last-n 3", "unknown flag --repeat-last-n; did you mean --penalty_window?"),
        ("-n 3", "unknown flag -n; did you mean --max_length?"),
        ("--prompt a --prompt b", "--prompt is given 2 times"),
        ("--data_file a --data_file b", "--data_file is given 2 times"),
        ("--lora_path a --lora_path b", "--lora_path is given 2 times"),
        ('--logit_bias {"5":1,"5":2}', "--logit_bias has two values for '5'"),
        ('--logit_bias {"5":1,"05":2}', "--logit_bias has two values for 5"),
        ("-z", "unknown flag -z; see `predictor --help`"),
        ("--top_p 2", "--top_p must be a number from 0 to 1, not '2'"),
        ("--top_k --seed 1", "--top_k needs a value"),
        ("--prompt two words", "'words' belongs to no flag; put quotes"),
        ("--choices yes no", "'no' belongs to no flag; repeat --choices for each"),
        ("serve a/b", "'a/b' belongs to no flag; put its flag before it, as in --model_name_or_path"),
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


def test_a_file_given_in_place_of_its_text_is_pointed_out(folder, caplog):
    for name in ("json_schema", "grammar", "tools", "prompt_template"):
        with pytest.raises(PredictorError, match=f"to read the file in.jsonl, give --{name}_file"):
            parse(f"--{name}", "in.jsonl")
    assert parse("--system_prompt", "in.jsonl", "--prompt", "Hi").flags["system_prompt"] == "in.jsonl"
    (warning,) = caplog.messages
    assert warning.endswith("give --system_prompt_file")


def test_no_repeated_flag_is_dropped_in_silence(tmp_path, caplog):
    (tmp_path / "a.yaml").write_text("top_k: 1\nseed: 1")
    (tmp_path / "b.yaml").write_text("seed: 2")
    words = '--reference a --reference b --logit_bias {"1":1} --logit_bias {"2":2} --min_p 0 --min_p 0.0'
    given = parse(*words.split(), "--config", f"{tmp_path}/a.yaml", "--config", f"{tmp_path}/b.yaml")
    assert given.values == {
        "reference": ("a", "b"),
        "logit_bias": {1: 1, 2: 2},
        "min_p": 0,
        "top_k": 1,
        "seed": 2,
    }
    assert caplog.messages == []
    assert parse("--seed", "1", "--seed", "2").values == {"seed": 2}
    assert caplog.messages == ["--seed is given 2 times, and the last counts"]


@pytest.mark.parametrize(
    "text", ["logit_bias: {5: 1, 5: 2}", "speculate_verify_options: {a: {b: 1, b: 2}}", "seed: null\nseed: 1"]
)
def test_a_repeated_yaml_key_is_refused_at_any_depth(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(PredictorError, match="is set twice"):
        parse("--config", str(tmp_path / "c.yaml"))


@pytest.mark.parametrize(
    ("config", "flags", "greedy"),
    [
        ("decode_strategy: greedy_search", "--temperature 2", False),
        ("decode_strategy: greedy_search", "--top_k 40", False),
        ("decode_strategy: greedy_search", "--top_p 1", True),
        ("decode_strategy: greedy_search", "--temperature 2 --decode_strategy greedy_search", True),
        ("decode_strategy: greedy_search\ntemperature: 2", "--seed 1", True),
        ("temperature: 0", "--decode_strategy sampling", False),
        ("min_length: 50", "--max_length 5", False),
    ],
)
def test_a_config_makes_no_flag_void(tmp_path, config, flags, greedy):
    (tmp_path / "c.yaml").write_text(config)
    given = parse("--config", str(tmp_path / "c.yaml"), *flags.split())
    assert given.build(PredictorArgument).greedy == greedy


def test_a_typed_stop_has_llama_cpps_escapes(tmp_path):
    given = parse("--stop", r"\n", "--stop", r"a\tb\x41\\n\end", "--prompt", r"\n")
    assert given.values == {"stop": ("\n", "a\tbA\\n\\end"), "prompt": r"\n"}
    (tmp_path / "c.yaml").write_text(r"""stop: [\n, '\n\n', "\\n"]""")
    assert parse("--config", str(tmp_path / "c.yaml")).values == {"stop": ("\n", "\n\n", r"\n")}


def test_other_engines_names_point_to_options_that_exist():
    options = options_of(PredictorArgument, ModelArgument, RayDataArgument, TextFiles).keys()
    assert {*OUR_NAMES.values(), *SHORT_FLAGS.values()} <= options
    assert not OUR_NAMES.keys() & options


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("speculate_method", "fixed when the model loads; give speculate_method to PredictorArgument"),
        ("max_model_len", "fixed when the model loads; give total_max_length to"),
        ("max_new_tokens", "did you mean max_length"),
    ],
)
def test_a_request_is_told_what_is_fixed_at_load(name, complaint):
    with pytest.raises(PredictorError, match=complaint):
        refuse_unknown([name], REQUEST_OPTIONS, "request setting", options_of(PredictorArgument))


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
