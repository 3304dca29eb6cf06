"""What a request gets when it does not say."""

import pytest

from predictor import PredictorArgument, PredictorError
from predictor.arguments import request_settings, with_model_defaults
from predictor.cli.main import main
from predictor.evaluation.internals import engine_of
from tests.scripted import PROMPTS, answers, load, total, write_reciter
from tests.tiny_model import write_tiny_model

NGRAM, OWN = "inference_with_reference", {"temperature": 0.3, "top_k": 20, "decode_strategy": "greedy_search"}


@pytest.mark.parametrize("settings", [{}, {"top_k": 1}, {"speculate_max_draft_token_num": 8}])
def test_choosing_the_n_gram_drafter_keeps_the_text(tiny_model, settings):
    shared = {"seed": 0, "logit_bias": dict.fromkeys(b"abc", 100), **settings}
    results = load(tiny_model, NGRAM, **shared).generate(PROMPTS)
    assert answers(results) == answers(load(tiny_model, **shared).generate(PROMPTS))
    assert total(results, "accepted")


@pytest.mark.parametrize(
    ("own", "longest"),
    [({"speculate_verify_strategy": "topp_window"}, 5), ({"speculate_verify_window": 7}, 10), ({}, 1)],
)
def test_drafts_for_the_window_are_longer_than_it(tmp_path, own, longest):
    text, lengths = "abcdefghijklmnopqrstuvwxyz", []
    predictor = load(write_reciter(tmp_path, text), NGRAM)
    engine_of(predictor).listeners.append(lambda job, step, _: lengths.append(len(step.draft)))
    predictor.predict(["a"], reference=text, **own)
    assert max(lengths) == longest


def test_the_example_keeps_the_strategy_of_a_window_flag(tmp_path, capsys):
    flags = f"--speculate_method {NGRAM} --speculate_verify_window 2 --max_length 2 --model_name_or_path"
    assert main([*flags.split(), str(write_tiny_model(tmp_path, max_position_embeddings=1024))]) == 0
    assert "verified by topp_window" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "fields", "expected"),
    [
        ({}, {}, (0.3, 20, 0.7, True)),
        ({"temperature": 0.95}, {}, (0.95, 20, 0.7, False)),
        ({}, {"top_k": 5}, (0.3, 5, 0.7, False)),
        ({"decode_strategy": "sampling"}, {}, (0.3, 20, 0.7, False)),
        ({"decode_strategy": "greedy_search"}, {"temperature": 2}, (2, 20, 0.7, False)),
        ({"decode_strategy": "greedy_search", "temperature": 2}, {}, (2, 20, 0.7, True)),
    ],
)
def test_a_flag_or_field_wins_then_the_model_then_our_default(flags, fields, expected):
    own = request_settings(with_model_defaults(PredictorArgument(**flags), OWN), fields)
    assert (own.temperature, own.top_k, own.top_p, own.greedy) == expected


@pytest.mark.parametrize(
    ("settings", "text", "count"),
    [
        ({"stop": "<|pad|>"}, "bc", 3),
        ({"stop": "c<|pad|>d"}, "b", 4),
        ({"stop": "c<|pad|>x"}, "bcdef", 7),
        ({"stop": "cd"}, "b", 4),  # a special token has no text, unless a stop string spells it
        ({"stop": "pad"}, "bcdef", 7),
        ({"stop": "<|end|>", "ignore_eos": True}, "bcdef", 7),
        ({"stop_token_ids": [259, 300]}, "bc", 3),
        ({"stop_token_ids": ord("d"), "ignore_eos": True}, "bc", 4),
        ({"stop": ["c", "e"], "min_length": 3}, "bcd", 5),
        ({"stop": "c", "min_length": 2}, "b", 2),
        ({"stop_token_ids": list(b"ce"), "min_length": 3}, "bcd", 5),
    ],
)
def test_stops(tmp_path, settings, text, count):
    predictor = load(write_reciter(tmp_path, [*"abc", 259, *"def", 258]), temperature=0)
    (result,) = predictor.generate(["a"], **settings)
    assert (result.text, len(result.token_ids), result.finish_reason) == (text, count, "stop")
    assert "".join(predictor.stream_predict("a", **settings)) == text


def test_a_keyword_wins_over_a_config_that_would_make_it_void(tmp_path):
    (config := tmp_path / "greedy.yaml").write_text("decode_strategy: greedy_search")
    assert PredictorArgument(config=config).greedy
    assert not PredictorArgument(config=config, temperature=2).greedy


def test_an_option_that_is_fixed_at_load_says_so():
    with pytest.raises(PredictorError, match=r"speculate_method .*load"):
        request_settings(PredictorArgument(), {"speculate_method": "none"})
