"""Every drafter and verifier, trees, LoRA and prefix caching work with every family."""

import copy
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from predictor import PredictorArgument, PredictorError
from predictor.arguments import GenerationSettings
from predictor.evaluation.internals import SharedModels, engine_of
from predictor.options.built_in import built_in_entry, built_in_names
from tests.engine.test_windows import add, finish
from tests.gguf_model import write_gguf
from tests.heads import write_constant_head
from tests.internals import block_bytes, is_idle, poison_cache
from tests.models.adapters import load_with_peft, save_adapter
from tests.models.saved import distance, save_with_transformers
from tests.models.test_families import FIRSTS, IN_GGUF, MODELS
from tests.reference import load_reference
from tests.scripted import Oracle, TreeOracle, answers, load, total

PROMPTS = ["abbaabababbbaaab" * 2, "the cat sat on the mat; ab, ba"]  # longer than the windows
# Answers of two letters, which every drafter can guess now and then.
SETTINGS = {"logit_bias": dict.fromkeys(b"ab", 50), "temperature": 4.0, "top_p": 1, "seed": 0}
ENGINE = {"chat_template": "none", "num_threads": 1, "block_size": 16, "max_length": 16, "batch_size": 2}
ATTENTION = r".*\.((self_attn|linear_attn|conv)\.\w*_proj\w*|attn\.c_\w+)"

# Each with what it is given as draft_model_name_or_path.
GUESSERS = {"auto": [None, "model", "head"], "draft_head": ["head"], "eagle": [], "mtp": []}
DRAFTERS = [
    (name, guesser)
    for name in built_in_names("drafters")
    for guesser in GUESSERS.get(
        name, ["model" if built_in_entry("drafters", name).takes_draft_model else None]
    )
    if name != "none"
]


class Family:
    """A tiny model, loaded once, and what plain decoding gives."""

    def __init__(self, name, folder):
        kind, settings = MODELS[name]
        self.name, self._models = name, SharedModels()
        self.is_recurrent = kind.startswith(("lfm2", "qwen3_5"))
        self.model = save_with_transformers(folder / "model", kind, **copy.deepcopy(settings))
        (folder / "head").mkdir()
        self.head = write_constant_head(folder / "head", self.model, [dict.fromkeys(b"ab", 0.49)] * 3)
        self.sampled = self.load().generate(PROMPTS)
        self.greedy = self.load().generate(PROMPTS, temperature=0)

    def load(self, drafter="none", verifier=None, model=None, **options):
        options = ENGINE | SETTINGS | {"speculate_draft_policy": "fixed"} | options
        arguments = PredictorArgument(
            model_name_or_path=str(model or self.model),
            speculate_method=drafter,
            speculate_verify_strategy=verifier,
            **options,
        )
        return self._models.fresh(arguments)


@pytest.fixture(scope="module", params=sorted(FIRSTS))
def family(request, tmp_path_factory):
    return Family(request.param, tmp_path_factory.mktemp("family"))


def steps_of(predictor):
    steps = []
    engine_of(predictor).listeners.append(lambda job, step, timing: steps.append(step))
    return steps


@pytest.mark.no_cover
def test_every_drafter_keeps_the_bits(family):
    confidences = {}
    for drafter, guesser in DRAFTERS:
        path = guesser and str(getattr(family, guesser))
        predictor = family.load(drafter, "exact", draft_model_name_or_path=path, prefill_chunk_size=13)
        steps = steps_of(predictor)
        results = predictor.generate(PROMPTS)
        assert answers(results) == answers(family.sampled), (drafter, guesser)
        assert total(results, "accepted"), (drafter, guesser)
        confidences[drafter, guesser] = [step.draft.confidences for step in steps]
        if guesser:  # has a say
            assert confidences[drafter, guesser] != confidences.get((drafter, None)), (drafter, guesser)
        if drafter == "draft_model":  # it is the target, and shares its noise
            assert total(results, "accepted") == total(results, "drafted")
        assert is_idle(predictor)


@pytest.mark.no_cover
def test_every_verifier_accepts_drafts_and_the_lossless_keep_greedy_text(family):
    predictor = family.load(Oracle(PROMPTS, family.greedy, length=6, right=4), temperature=0)
    for name in built_in_names("verifiers"):
        greedy = predictor.generate(PROMPTS, speculate_verify_strategy=name)
        sampled = predictor.generate(PROMPTS, speculate_verify_strategy=name, temperature=1)
        for results in (greedy, sampled):
            assert [len(tokens) for tokens, *_ in answers(results)] == [16, 16], name
            assert total(results, "accepted"), name
        if not built_in_entry("verifiers", name).create(GenerationSettings()).lossy:
            assert answers(greedy) == answers(family.greedy), name


def test_trees_keep_the_bits(family):
    predictor = family.load(TreeOracle(PROMPTS, family.sampled, length=12, right=10), "exact")
    poison_cache(predictor)
    steps = steps_of(predictor)
    assert answers(predictor.generate(PROMPTS)) == answers(family.sampled)
    assert max(len(step.path) for step in steps if not step.draft.is_chain) == 4


def test_mask_blocks_keep_the_bits_if_verified_and_otherwise_emit_whole(family):
    if family.is_recurrent:
        with pytest.raises(PredictorError, match="recurrent layers see only the past"):
            family.load(decode_strategy="block_confidence", mask_token_id=259)
        return
    predictor = family.load(decode_strategy="block_confidence", mask_token_id=259, n_future_tokens=4)
    verified = predictor.generate(PROMPTS, speculate_verify_strategy="exact")
    assert answers(verified) == answers(family.sampled)
    assert total(verified, "accepted")
    whole = predictor.generate(PROMPTS, confidence_threshold=0)
    assert [result.stats.steps for result in whole] == [4, 4]
    assert answers(whole[:1]) == answers(predictor.generate(PROMPTS[:1], confidence_threshold=0))


@pytest.mark.no_cover
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_an_adapter_gives_the_logits_of_peft_and_drafts_keep_its_bits(family, tmp_path):
    adapter = str(save_adapter(tmp_path, family.model, target_modules=ATTENTION))
    predictor = family.load(lora_path=adapter, logit_bias={})
    assert distance(predictor, load_with_peft(family.model, adapter), PROMPTS[:1]) < 1e-4
    assert distance(predictor, load_reference(family.model), PROMPTS[:1]) > 0.01
    require_same_under_trees(family, lora_path=adapter)


def test_the_8_bit_cache_is_close_and_drafts_keep_its_bits(family):
    small = {"cachekv_int8_type": "dynamic"}
    assert block_bytes(family.load(**small)) < block_bytes(family.load()) / 2
    results = require_same_under_trees(family, **small)
    gaps = [
        abs(ours.logprobs[0] - other.logprobs[0]) for ours, other in zip(results, family.sampled, strict=True)
    ]
    assert 0 < max(gaps) < 0.2


def require_same_under_trees(family, **options):
    plain = family.load(**options).generate(PROMPTS)
    results = family.load(TreeOracle(PROMPTS, plain), "exact", **options).generate(PROMPTS)
    assert answers(results) == answers(plain)
    assert total(results, "accepted") > 10
    return results


def test_a_prefix_hit_keeps_the_bits(family):
    predictor = family.load(cache_prompt=True)
    poison_cache(predictor)
    predictor.generate([PROMPTS[0][:21] + "!"])
    (job,) = finish(predictor, add(predictor, PROMPTS[0]))
    assert job.reused in (range(1, 22) if family.is_recurrent else [21])  # a state goes on from a snapshot
    assert answers([job.result]) == answers(family.sampled[:1])


def test_answers_to_one_prompt_share_it_and_keep_the_bits(family):
    predictor = family.load()
    poison_cache(predictor)
    jobs = finish(predictor, add(predictor, PROMPTS[0], count=3))
    assert [job.reused for job in jobs] == [0, 31, 31]
    assert answers([job.result for job in jobs]) == answers(family.sampled[:1]) * 3


def test_a_head_knows_its_target_in_any_form_and_no_other(family, tmp_path):
    def with_head(model, **options):
        return family.load("draft_head", model=model, draft_model_name_or_path=str(family.head), **options)

    with_head(family.model, quant_type="weight_only_int4")
    if family.name in IN_GGUF:
        with_head(write_gguf(tmp_path / "model.gguf", family.model))
    path = shutil.copytree(family.model, tmp_path / "other") / "model.safetensors"
    # Its norms stay, so only the sample of a matrix can tell.
    tensors = {name: -array if array.ndim > 1 else array for name, array in load_file(path).items()}
    save_file(tensors, path, metadata={"format": "pt"})
    with pytest.raises(PredictorError, match="last layer's weights differ"):
        with_head(path.parent)


def test_a_head_takes_its_target_without_the_rows_that_pad_the_vocabulary(tmp_path):
    kind, settings = MODELS["Gemma 3"]
    model = save_with_transformers(tmp_path / "model", kind, **copy.deepcopy(settings), vocab_size=288)
    embedding = load_file(model / "model.safetensors")["model.embed_tokens.weight"]
    cut = write_gguf(tmp_path / "cut.gguf", model, tensors={"token_embd.weight": embedding[:260]})
    options = {"draft_model_name_or_path": str(tmp_path), "speculate_draft_policy": "fixed", **SETTINGS}
    write_constant_head(tmp_path, model, [dict.fromkeys(b"ab", 0.49)])
    assert total(load(cut, "draft_head", **options).generate(PROMPTS), "accepted")
    write_constant_head(tmp_path, model, [{270: 0.9}])
    with pytest.raises(PredictorError, match="vocab_size is 288, not 260"):
        load(cut, "draft_head", **options)
