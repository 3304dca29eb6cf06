import copy
import dataclasses
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from predictor.arguments import GenerationSettings, ModelArgument, PredictorArgument, request_settings
from predictor.errors import PredictorError
from predictor.options.config_file import MAX_CONFIG_DEPTH, MAX_CONFIG_MIB
from predictor.options.declaration import given_names, options_of
from predictor.verifiers import topp_window


def refusal(**values):
    with pytest.raises(PredictorError) as caught:
        PredictorArgument(**values)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_the_defaults():
    arguments = PredictorArgument()
    assert (arguments.max_length, arguments.min_length, arguments.decode_strategy) == (8192, 1, "sampling")
    assert (arguments.top_k, arguments.top_p, arguments.temperature) == (0, 0.7, 0.95)
    assert (arguments.batch_size, arguments.block_size, arguments.quant_type) == (1, 64, "")
    verifier = topp_window.ENTRY.create(arguments)
    assert (verifier.window, verifier.top_count) == (2, 5)
    assert ModelArgument().output_file == "output.json"


@pytest.mark.parametrize(
    ("name", "value", "stored"),
    [
        ("max_length", "12", 12),
        ("max_length", np.int64(12), 12),
        ("max_length", None, 8192),
        ("temperature", np.float32(0.5), 0.5),
        ("top_p", "1e-1", 0.1),
        ("seed", 2**63 - 1, 2**63 - 1),
        ("stop", "end", ("end",)),
        ("stop", ["a", "\n"], ("a", "\n")),
        ("ignore_eos", "Yes", True),
        ("dtype", "Float16", "float16"),
        ("model_name_or_path", Path("a"), "a"),
        ("model_name_or_path", "~/a", str(Path.home() / "a")),
        ("kv_cache_memory", "512MB", 512_000_000),
        ("kv_cache_memory", "1.5 GiB", 3 << 29),
        ("kv_cache_memory", "2g", 2 << 30),
        ("kv_cache_memory", 4096, 4096),
        ("speculate_method", "None", "none"),
        ("speculate_method", "my.Module:Drafter", "my.Module:Drafter"),
        ("speculate_verify_strategy", Path, Path),
        ("speculate_verify_options", '{"k": [1]}', {"k": [1]}),
        ("cachekv_int8_type", "None", None),
        ("export_precache", "0", False),
        ("model_prefix", "model", "model"),
    ],
)
def test_values_are_normalised(name, value, stored):
    result = getattr(PredictorArgument(**{name: value}), name)
    assert result == stored
    assert type(result) is type(stored)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_length", 0),
        ("max_length", 1.5),
        ("max_length", True),
        pytest.param("max_length", 10**5000, id="endless"),
        ("temperature", -1),
        ("temperature", "nan"),
        ("temperature", [1]),
        ("top_p", 1.01),
        ("repetition_penalty", 0),
        ("seed", -1),
        ("seed", 2**63),
        ("stop", ""),
        ("stop", [1]),
        ("stop", "\ud83d"),
        ("ignore_eos", "maybe"),
        ("block_size", 24),
        ("num_threads", 257),
        ("kv_cache_memory", "lots"),
        ("kv_cache_memory", 0),
        ("model_name_or_path", ""),
        ("speculate_method", 3),
        ("speculate_max_draft_token_num", 257),
        ("speculate_verify_window", 0),
        ("speculate_verify_options", "[1]"),
        pytest.param("speculate_verify_options", "[" * 100_000, id="deep"),
    ],
)
def test_a_bad_value_is_named_with_what_is_allowed(name, value):
    assert refusal(**{name: value}).startswith(f"{name} must be ")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("decode_strategy", "beam_search"),
        ("quant_type", "a8w8"),
        ("device", "xpu"),
    ],
)
def test_a_choice_that_we_lack_is_refused_by_name(name, value):
    assert refusal(**{name: value}).startswith(f"{name} {value} is not supported; ")


@pytest.mark.parametrize("name", ["prefix_path", "export_precache", "model_prefix"])
def test_a_feature_that_we_lack_is_refused_by_name(name):
    assert refusal(**{name: "1"}).startswith(f"{name} is not supported; ")


def test_typos_get_a_suggestion():
    assert refusal(temprature=1).endswith("did you mean temperature?")
    assert refusal(decode_strategy="greedy").endswith("did you mean greedy_search?")
    assert refusal(threads=1).endswith("did you mean num_threads?")


def test_the_minimum_length_cannot_pass_the_maximum():
    assert "min_length 9 is above max_length 8" in refusal(min_length=9, max_length=8)


def test_assignment_is_checked_too():
    arguments = PredictorArgument(top_k=3)
    arguments.stop = "x"
    assert arguments.stop == ("x",)
    assert given_names(arguments) == {"top_k", "stop"}
    with pytest.raises(PredictorError, match="top_p must be"):
        arguments.top_p = 2
    with pytest.raises(PredictorError, match="did you mean top_p"):
        arguments.topp = 1


def test_copies_are_equal_and_share_no_default():
    arguments = PredictorArgument(stop="x", kv_cache_memory="1GB")
    assert pickle.loads(pickle.dumps(arguments)) == copy.copy(arguments) == dataclasses.replace(arguments)
    arguments.speculate_verify_options["k"] = 1
    assert PredictorArgument().speculate_verify_options == {}


def test_greedy():
    assert GenerationSettings(decode_strategy="greedy_search").greedy
    assert GenerationSettings(temperature=0).greedy
    assert not GenerationSettings().greedy


def test_a_request_inherits_everything_but_the_seed():
    arguments = PredictorArgument(top_k=7, seed=1, stop="x", min_length=10)
    assert request_settings(arguments, {"top_p": 0.5, "top_k": None}) == GenerationSettings(
        top_k=7, top_p=0.5, stop="x", min_length=10
    )
    assert request_settings(arguments, {"seed": 0}).seed == 0
    assert request_settings(arguments, {"max_length": 4}).min_length == 4
    with pytest.raises(PredictorError, match="min_length 5 is above"):
        request_settings(arguments, {"max_length": 4, "min_length": 5})
    with pytest.raises(PredictorError, match="unknown request setting 'max_lenght'; did you mean max_length"):
        request_settings(arguments, {"max_lenght": 4})
    with pytest.raises(PredictorError, match="batch_size is not a request setting, since it is fixed"):
        request_settings(arguments, {"batch_size": 4})


def test_a_benchmark_ignores_end_tokens():
    assert request_settings(PredictorArgument(benchmark=True), {}).ignore_eos


def test_descriptions_state_range_default_and_lack_of_effect():
    options = options_of(PredictorArgument)
    assert options["top_p"].description.endswith("Takes a number from 0 to 1. Default: 0.7.")
    assert options["min_p"].description.endswith("Default: 0.0.")
    assert options["block_attn"].description.endswith("has no effect.")
    assert "Not supported" in options["prefix_path"].description


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=4,
)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.sampled_from(list(options_of(PredictorArgument, ModelArgument).items())), anything)
def test_any_value_is_stored_in_a_stable_form_or_refused_in_one_line(declared, value):
    name, option = declared
    try:
        stored = option.checked(name, value)
    except PredictorError as error:
        message = str(error)
    else:
        assert repr(option.checked(name, stored)) == repr(stored)
        return
    assert message.startswith(name)
    assert len(message.splitlines()) == 1


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
        return tmp_path / "c.yaml"

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_fills_what_was_not_given(config, encoding):
    path = config("top_k: 3\r\nmax-length: 9\r\nstop: 終\r\nseed: null\r\ndata_file: x\r\n", encoding)
    arguments = PredictorArgument(config=path, top_k=0)
    assert (arguments.top_k, arguments.max_length, arguments.stop, arguments.seed) == (0, 9, ("終",), None)


def test_yaml_scalars_mean_what_the_same_flag_would(config):
    text = "stop: [no, 1.10]\nseed: 010\nmin_p: 1e-2\nspeculate_verify_options: {a: 1e-3, b: [true]}"
    arguments = PredictorArgument(config=config(text))
    assert (arguments.stop, arguments.seed, arguments.min_p) == (("no", "1.10"), 10, 0.01)
    assert arguments.speculate_verify_options == {"a": 0.001, "b": [True]}


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n"])
def test_an_empty_config_sets_nothing(config, text):
    assert given_names(PredictorArgument(config=config(text))) == {"config"}


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("top_k: 1\ntemprature: 1", "line 2: unknown key 'temprature'; did you mean temperature?"),
        ("top_k: 1\ntop_p: 7", "line 2: top_p must be"),
        ("top_k: 1\ntop_k: 2", "line 2: top_k is set twice"),
        ("top_k: 1\n\tseed: 2", "line 2: not valid YAML"),
        ("top_k: \x01", "not valid YAML"),
        ("top_k:", "line 1: top_k has no value"),
        ("seed: 1\ntop_k:\xa01\ntop_p: 1", "no-break spaces"),
        ("- top_k", "not a YAML mapping"),
        ("config: other.yaml", "cannot name another"),
        ("stop: &a [x]\nprompt: *a", "aliases are not supported"),
        ("speculate_verify_options: {a: !!python/name:os.getcwd }", "not valid YAML"),
        pytest.param("stop: " + "[" * 100_000, f"over {MAX_CONFIG_DEPTH} levels", id="deep"),
        pytest.param("#" * ((MAX_CONFIG_MIB << 20) + 1), "over the limit", id="large"),
    ],
)
def test_a_bad_config_is_refused(config, text, complaint):
    assert complaint in refusal(config=config(text))
