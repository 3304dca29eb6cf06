import json
from pathlib import Path

import pytest

from predictor import PredictorArgument
from predictor.cli.flags import parse_flags
from predictor.errors import PredictorError
from predictor.evaluation.sides import plan_sides
from predictor.evaluation.sweeps import Config
from predictor.options.fastdeploy import KEYS
from predictor.options.verifier_aliases import VERIFIER_ALIASES, is_installed
from tests.scripted import PROMPTS, answers, load

NGRAM = {"method": "ngram", "num_speculative_tokens": 3}
DEFAULTS = {
    **{"speculate_max_draft_token_num": 1, "speculate_max_ngram_size": 5},
    **{"speculate_verify_strategy": "topp", "speculate_verify_window": 2, "speculate_max_candidate_len": 5},
}


def from_flags(*words):
    return parse_flags([str(word) for word in words], "predictor", "", PredictorArgument).build(
        PredictorArgument
    )


@pytest.mark.parametrize(
    ("config", "ours"),
    [
        ({}, {"speculate_method": "none"}),
        ({"method": "naive", "model": None, "accept_policy": "normal"}, {"speculate_method": "none"}),
        (
            {"method": "ngram_match", "num_speculative_tokens": 4, "max_ngram_size": 3, "min_ngram_size": 1},
            {
                "speculate_method": "inference_with_reference",
                **{"speculate_max_draft_token_num": 4, "speculate_max_ngram_size": 3},
            },
        ),
        (
            {"method": "suffix", "suffix_decoding_max_cached_requests": 0, "verify_strategy": "GREEDY"},
            {
                **{"speculate_method": "auto", "speculate_min_confidence": 0.1, "draft_memory": "none"},
                "speculate_verify_strategy": "greedy",
            },
        ),
        (
            {"method": "MTP", "model": "head", "quantization": "wint8", "num_model_steps": 2},
            {
                **{"speculate_method": "mtp", "speculate_max_draft_token_num": 2},
                **{"draft_model_name_or_path": "head", "draft_model_quant_type": "weight_only_int8"},
            },
        ),
        ({"method": "mtp", "mtp_strategy": "with_ngram"}, {"speculate_method": "auto"}),
        (
            {"verify_window": 4, "max_candidate_len": 9},
            {"speculate_method": "none", "speculate_verify_window": 4, "speculate_max_candidate_len": 9},
        ),
    ],
)
def test_every_way_to_give_it_comes_to_our_options(config, ours, tmp_path):
    expected, text = PredictorArgument(**DEFAULTS | ours), json.dumps(config)
    assert (
        PredictorArgument(speculative_config=config) == PredictorArgument(speculative_config=text) == expected
    )
    assert from_flags("--speculative-config", text) == from_flags(f"--speculative_config={text}") == expected
    for value in (text, f"'{text}'"):
        (path := tmp_path / "c.yaml").write_text(f"speculative_config: {value}")
        assert from_flags("--config", path) == expected
        assert vars(PredictorArgument(config=path)).items() >= (DEFAULTS | ours).items()


def test_our_own_options_override_it_from_any_source(tmp_path):
    (path := tmp_path / "c.yaml").write_text("speculate_max_draft_token_num: 7")
    config = NGRAM | {"verify_strategy": "greedy"}
    for arguments in (
        from_flags(
            "--config", path, "--speculative-config", json.dumps(config), "--speculate_verify_strategy=tilt"
        ),
        PredictorArgument(config=path, speculative_config=config, speculate_verify_strategy="tilt"),
    ):
        assert arguments.speculate_max_draft_token_num == 7
        assert (arguments.speculate_verify_strategy, arguments.speculate_verify_options) == ("tilt", {})


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"quantization": {"a": 1}}, "quantization must be wint8 or wint4"),
        ({"accept_policy": "accept_all"}, "accept_policy accept_all is not supported"),
        ({"benchmark_mode": True}, "benchmark_mode is not supported"),
        ({"verify_strategy": "top_p"}, "did you mean topp"),
        ({"num_speculative_token": 2}, "did you mean num_speculative_tokens"),
        ({"verify_window": [1]}, "verify_window must be an integer"),
        ("{method: ngram}", "must be a mapping, or a JSON object"),
    ],
)
def test_what_we_lack_is_refused_by_name(config, complaint):
    with pytest.raises(PredictorError, match=complaint):
        PredictorArgument(speculative_config=config)


def test_every_key_is_documented():
    page = (Path(__file__).parents[1] / "docs/migrating.md").read_text(encoding="utf-8")
    assert [key for key in KEYS if f"`{key}`" not in page] == []


def test_benchmarked_configs_share_their_plain_side():
    configs = [Config(method, {"speculative_config": {"method": method}}) for method in ("ngram", "suffix")]
    assert [side.name for side in plan_sides(configs, noise_floor=False)] == ["plain", "ngram", "suffix"]


@pytest.mark.parametrize("alias", VERIFIER_ALIASES)
def test_a_name_gives_the_answers_of_our_verifier(tiny_model, alias):
    def run(strategy, request=None, **options):
        predictor = load(tiny_model, None, strategy, seed=0, **{"speculative_config": NGRAM} | options)
        return answers(predictor.generate(PROMPTS, speculate_verify_strategy=request))

    verifier, options = VERIFIER_ALIASES[alias]
    expected = run(verifier, speculate_verify_options=options)
    assert run(alias.upper()) == expected
    assert run(None, speculative_config=NGRAM | {"verify_strategy": alias}) == expected
    assert run("relaxed", alias.upper(), speculate_verify_options={"relaxed_topk": 9}) == expected


def test_greedy_takes_no_options_and_drops_those_of_a_weaker_verifier(tiny_model, tmp_path):
    with pytest.raises(PredictorError, match=r"greedy takes no .* or use relaxed"):
        load(tiny_model, "auto", "greedy", speculate_verify_options={"relaxed_topk": 3})
    (path := tmp_path / "c.yaml").write_text(
        "speculate_verify_strategy: tilt\nspeculate_verify_options: {strength: 1}"
    )
    assert PredictorArgument(config=path, speculate_verify_strategy="greedy").speculate_verify_options == {}


def test_an_installed_plug_in_keeps_its_name(tiny_model, tmp_path, monkeypatch, request):
    (info := tmp_path / "own-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: own\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[predictor.verifiers]\ngreedy = own_greedy:Own\n")
    (tmp_path / "own_greedy.py").write_text(
        "from predictor import Verdict, Verifier\n"
        "class Own(Verifier):\n"
        "    def verify(self, draft, rows, request): return Verdict((), 65)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    is_installed.cache_clear()
    request.addfinalizer(is_installed.cache_clear)
    predictor = load(tiny_model, "inference_with_reference", "greedy", seed=0)
    assert any(65 in result.token_ids and result.stats.drafted for result in predictor.generate(PROMPTS))
    with pytest.raises(PredictorError, match="greedy is an installed plug-in"):
        predictor.generate(["x"], speculate_verify_strategy="greedy")
    arguments = PredictorArgument(speculative_config={"verify_strategy": "greedy"})
    assert arguments.speculate_verify_strategy == "relaxed"
