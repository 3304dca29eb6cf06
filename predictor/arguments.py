"""Every option, declared once for Python, the command line, YAML files and the docs."""

# Group.option returns a dataclasses.field, which the linter takes for a shared default.
# ruff: noqa: RUF009

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from predictor.errors import PredictorError
from predictor.files.writing import Paths, numbered
from predictor.options.answer_shape import ShapeSettings
from predictor.options.built_in import built_in_names
from predictor.options.config_file import read_config
from predictor.options.declaration import Group, given_names, options_of, refuse_unknown
from predictor.options.fastdeploy import with_speculative_config
from predictor.options.kinds import (
    Boolean,
    ByteSize,
    Choice,
    ChoiceOrPlugin,
    Encoding,
    Integer,
    Keywords,
    Location,
    Number,
    OptionalChoice,
    Revision,
    Several,
    Strings,
    Text,
    TokenBiases,
)
from predictor.options.layering import layered
from predictor.options.paddlenlp_flags import (
    REFUSED_DEVICES,
    REFUSED_QUANT_TYPES,
    REFUSED_STRATEGIES,
    PaddleNLPFlags,
    PaddleNLPModelFlags,
)
from predictor.options.rare_samplers import RareSamplers
from predictor.options.verifier_aliases import VERIFIER_ALIASES, is_alias, meaning_of, without_alias

MAX_TOKENS = 2**31 - 1  # positions and token ids are int32 in the ops
LONGEST_DRAFT = 256
SEEDS = Integer(0, 2**63 - 1)
QUANT_TYPES = Choice(("", "weight_only_int8", "weight_only_int4"))
# A request's settings that decide its text only where the verifier lets drafts do so.
DRAFT_SETTINGS = (
    "speculate_max_draft_token_num",
    "speculate_min_draft_token_num",
    "speculate_min_confidence",
)
VERIFY_SETTINGS = (
    "speculate_verify_strategy",
    "speculate_verify_options",
    "speculate_verify_window",
    "speculate_max_candidate_len",
)

MODEL = Group("Model", "answer")
FILES = Group("Input and output", "files")
LENGTH = Group("Length", "answer")
SAMPLING = Group("Sampling", "answer")
SPECULATION = Group("Speculation", "answer")
BLOCKS = Group("For decode_strategy block_confidence only", "answer")
RESOURCES = Group("Resources", "speed")


@dataclass(kw_only=True)
class GenerationSettings(RareSamplers, ShapeSettings):
    """The options that one request may set."""

    max_length: int = LENGTH.option(
        8192, Integer(1, MAX_TOKENS), "The most new tokens in an answer. It shrinks to fit the context."
    )
    min_length: int = LENGTH.option(
        1,
        Integer(0, MAX_TOKENS),
        "End tokens are banned, and stops are passed over, until the answer has this many tokens.",
    )
    src_length: int | None = LENGTH.option(
        None,
        Integer(1, MAX_TOKENS),
        "Cut a longer prompt to this many tokens, on the left, keeping the chat template's frame. "
        "Unless this is given, no prompt is cut.",
    )
    stop: tuple[str, ...] = LENGTH.option(
        (), Strings(most=256, longest=4096), "End the answer before this text. The flag may be repeated."
    )
    stop_token_ids: tuple[int, ...] = LENGTH.option(
        (),
        Several(Integer(0, MAX_TOKENS), most=256),
        "End the answer at this token, as at an end token, but also under ignore_eos. "
        "The flag may be repeated.",
    )
    ignore_eos: bool = LENGTH.option(False, Boolean(), "Go on past end tokens, up to the length limit.")

    decode_strategy: str = SAMPLING.option(
        "sampling",
        Choice(("sampling", "greedy_search", "block_confidence")),
        "Draw each token at random, or take the most likely one. block_confidence, which is lossy, has a "
        "model that fills in masks draw several at once.",
        refused=REFUSED_STRATEGIES,
    )
    temperature: float = SAMPLING.option(
        0.95, Number(0, 1000), "Divides the logits, before the filters. 0 is greedy."
    )
    top_k: int = SAMPLING.option(
        0, Integer(0, MAX_TOKENS), "Draw from this many of the most likely tokens. 0 turns it off."
    )
    top_p: float = SAMPLING.option(
        0.7,
        Number(0, 1),
        "Draw from the most likely tokens that together reach this probability. "
        "1 turns it off, and 0 leaves the top token alone.",
    )
    min_p: float = SAMPLING.option(
        0.0, Number(0, 1), "Drop tokens under this share of the top token's probability. 0 turns it off."
    )
    repetition_penalty: float = SAMPLING.option(
        1.0, Number(0.01, 100), "Scales down the logit of a token that has appeared. 1 turns it off."
    )
    presence_penalty: float = SAMPLING.option(
        0.0, Number(-100, 100), "Subtracted once from the logit of a token that has appeared."
    )
    frequency_penalty: float = SAMPLING.option(
        0.0, Number(-100, 100), "Subtracted from a token's logit for each time that it has appeared."
    )
    penalty_window: int | None = SAMPLING.option(
        None,
        Integer(0, MAX_TOKENS),
        "All three penalties count just this many latest tokens, of the prompt too (llama.cpp's "
        "repeat_last_n). Unless given, repetition_penalty counts all the text, and the others the answer.",
    )
    temperature_last: bool = SAMPLING.option(
        False, Boolean(), "Use llama.cpp's order: top_k, top_p, min_p, and then the temperature."
    )
    logit_bias: dict[int, float] = SAMPLING.option(
        {},
        TokenBiases(16384, Integer(0, MAX_TOKENS), Number(-1e9, 1e9)),
        "Added to these tokens' logits, before the penalties.",
    )
    seed: int | None = SAMPLING.option(
        None,
        SEEDS,
        "Makes sampling repeatable. A request without a seed of its own derives one from this and its "
        "index in the file or list.",
    )

    speculate_max_draft_token_num: int | None = SPECULATION.option(
        None,
        Integer(0, LONGEST_DRAFT),
        "The most tokens in a draft (llama.cpp's n_max); 0 turns drafting off. Unless given it is 1 for "
        "inference_with_reference, or 15 on a GPU where the verifier keeps the text. Other methods size "
        "their own drafts. Under topp_window it always exceeds the window.",
    )
    speculate_min_draft_token_num: int = SPECULATION.option(
        0,
        Integer(0, LONGEST_DRAFT),
        "A shorter draft is not verified (llama.cpp's n_min). It has no effect on the sampled drafts of "
        "draft_model under rejection or block, which it would bias.",
    )
    speculate_min_confidence: float = SPECULATION.option(
        0.0,
        Number(0, 1),
        "A draft stops before a guess that is less sure than this (llama.cpp's p_min). "
        "It has no effect on inference_with_reference, which gives no confidences.",
    )
    speculate_verify_strategy: Any = SPECULATION.option(
        None,
        ChoiceOrPlugin(built_in_names("verifiers")),
        "The verifier, which decides how much of a draft stands. Unless given it is exact, which keeps the "
        "text. A request may name a built-in one, or in Python give a Verifier. FastDeploy's names topp, "
        "greedy and target_match work too.",
    )
    speculate_verify_options: dict[str, Any] = SPECULATION.option(
        {},
        Keywords(),
        "The verifier's own options, such as tilt's strength; for a plug-in, keyword arguments for its "
        "constructor. A request's are laid over the predictor's, unless it names another verifier.",
    )
    speculate_verify_window: int | None = SPECULATION.option(
        None,
        Integer(1, LONGEST_DRAFT),
        "For topp_window only: how many top tokens must follow a second-ranked one for it to be accepted, 2 "
        "unless given. With inference_with_reference, when sampling, giving it picks that verifier.",
    )
    speculate_max_candidate_len: int | None = SPECULATION.option(
        None,
        Integer(1, 1024),
        "For topp_window only: the most candidates in a row, 5 unless given. With inference_with_reference, "
        "when sampling, giving it picks that verifier.",
    )

    n_future_tokens: int | None = BLOCKS.option(
        None, Integer(1, 256), "Tokens in a block. Unless given, the block_size in the model's config, or 4."
    )
    confidence_threshold: float = BLOCKS.option(
        0.9, Number(0, 1), "A block's leading tokens are kept while their confidence is above this."
    )
    confidence_measure: str = BLOCKS.option(
        "prob_conf",
        Choice(("prob_conf", "entropy_conf")),
        "A token's confidence: its probability, or 1 - entropy / ln(vocabulary).",
    )

    cache_prompt: bool = RESOURCES.option(
        False,
        Boolean(),
        "Reuse the keys and values of earlier text that a prompt begins with, and keep this request's for "
        "later ones. The server and `predictor chat` have it on unless told otherwise. A data file, or one "
        "Python call with several prompts, then reads what they begin alike with once.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_length > self.max_length:
            raise PredictorError(
                f"min_length {self.min_length} is above max_length {self.max_length}; "
                "lower the one or raise the other"
            )

    @property
    def greedy(self) -> bool:
        """Whether the most likely token is always taken."""
        return (
            self.decode_strategy == "greedy_search" or self.top_k == 1 or 0 in (self.temperature, self.top_p)
        )


# As one request may set them: no request may name code to load.
REQUEST_OPTIONS = dict(options_of(GenerationSettings))
REQUEST_OPTIONS["speculate_verify_strategy"] = replace(
    REQUEST_OPTIONS["speculate_verify_strategy"],
    kind=Choice((*built_in_names("verifiers"), *VERIFIER_ALIASES)),
)


@dataclass(kw_only=True)
class _OwnOptions(GenerationSettings):
    model_name_or_path: str = MODEL.option(
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        Location("a folder, a GGUF file or a hub name"),
        "The model's folder or GGUF file, or its name on the Hugging Face hub. There a GGUF model is "
        "owner/repository:Q4_K_M or owner/repository/file.gguf.",
    )
    revision: str | None = MODEL.option(
        None,
        Revision(),
        "For a model_name_or_path on the hub: its branch, tag or commit, main unless given. "
        "An adapter or a draft model does not get it.",
    )
    device: str | None = MODEL.option(
        None,
        Choice(("cpu", "gpu")),
        "Where the model runs. Detected unless given.",
        refused=REFUSED_DEVICES,
    )
    dtype: str | None = MODEL.option(
        None,
        Choice(("float32", "bfloat16", "float16")),
        "The type that the weights are stored in. The checkpoint's unless given.",
    )
    quant_type: str = MODEL.option(
        "", QUANT_TYPES, "Quantize the weights while loading them.", refused=REFUSED_QUANT_TYPES
    )
    cachekv_int8_type: str | None = MODEL.option(
        None,
        OptionalChoice(("dynamic",)),
        "With dynamic, keys and values are cached in 8 bits, each with a scale of its own.",
        refused={"static": "use dynamic, which needs no calibration"},
    )
    lora_path: str | None = MODEL.option(
        None,
        Location("a folder, a file or a hub name"),
        "A LoRA adapter: a PEFT or PaddleNLP folder, a PEFT adapter's hub name, or a GGUF file.",
    )
    lora_scale: float = MODEL.option(
        1.0,
        Number(-100, 100),
        "Multiplies the change of an adapter: lora_path, or one in the model's folder.",
    )
    chat_template: str | None = MODEL.option(
        None,
        Location("none, a file or a folder"),
        "A file or folder that holds a chat template, or none to send prompts as they are. "
        "The tokenizer's unless given.",
    )
    pre_tokenizer: str | None = MODEL.option(
        None,
        Text(),
        "For a GGUF file: how its text is split before BPE, by llama.cpp's name, such as llama-bpe or qwen2. "
        "The file's own unless given.",
    )
    total_max_length: int | None = LENGTH.option(
        None,
        Integer(2, MAX_TOKENS),
        "The most tokens in a prompt and its answer together. The model's context unless given as less.",
    )

    speculate_method: Any = SPECULATION.option(
        None,
        ChoiceOrPlugin(built_in_names("drafters")),
        "The drafter, which guesses the next tokens. It changes the answer only under a lossy verifier. "
        "Unless given it is auto, or none where the custom ops are missing. Under none, the other "
        "speculation options have no effect: draft_model_name_or_path is not loaded, and draft_memory is "
        "neither read nor written.",
    )
    speculate_max_ngram_size: int | None = SPECULATION.option(
        None,
        Integer(1, 64),
        "For inference_with_reference only: the longest n-gram looked up. Unless given it is 1, or 3 on a "
        "GPU where the verifier keeps the text.",
    )
    draft_model_name_or_path: str | None = SPECULATION.option(
        None,
        Location("a folder, a GGUF file or a hub name"),
        "For auto and draft_model: a smaller model with the same tokenizer, or the target itself, quantized. "
        "For auto, draft_head, eagle and mtp: an EAGLE-3, DFlash, DSpark or MTP head, or one from "
        "`predictor train-head`. Without it, those four use the model's own MTP layer; none leaves that "
        "unloaded.",
    )
    draft_model_quant_type: str = SPECULATION.option(
        "", QUANT_TYPES, "Quantize the draft model or head while loading it.", refused=REFUSED_QUANT_TYPES
    )
    reference: str | tuple[str, ...] | None = SPECULATION.option(
        None,
        Several(Location("a path"), most=256, keeps_single=True),
        "A file of text that the answers will probably resemble; the flag may be repeated. auto and "
        "inference_with_reference copy drafts from it; the model never sees it. As a request's own setting, "
        "it is the text itself.",
    )
    draft_memory: str | None = SPECULATION.option(
        None,
        Location("none or a path"),
        "For auto: a file that keeps its memory of earlier answers from run to run, or none to remember "
        "nothing between requests. Unless given, the memory lasts as long as the process.",
        effect="speed",
    )
    speculate_draft_policy: Any = SPECULATION.option(
        None,
        ChoiceOrPlugin(built_in_names("policies")),
        "Picks how much of each draft is verified. Unless given it is cost for auto, draft_model and "
        "heads, and otherwise fixed.",
    )
    speculate_margin: float = SPECULATION.option(
        1.5,
        Number(0, 1000),
        "For the margin policy only: the least lead of the drafter's best logit over its second.",
    )
    speculate_drafter_options: dict[str, Any] = SPECULATION.option(
        {}, Keywords(), "Keyword arguments for the constructor of a plug-in that speculate_method names."
    )
    speculate_policy_options: dict[str, Any] = SPECULATION.option(
        {},
        Keywords(),
        "Keyword arguments for the constructor of a plug-in that speculate_draft_policy names.",
    )
    speculative_config: dict[str, Any] | str | None = SPECULATION.option(
        None,
        Keywords(),
        "FastDeploy's settings, with its defaults. They are turned into the options above, and fill in "
        "those that are not given.",
    )

    mask_token_id: int | None = BLOCKS.option(
        None,
        Integer(0, MAX_TOKENS),
        "The token that the model fills in. Unless given, the one in its config.",
    )

    batch_size: int = RESOURCES.option(1, Integer(1, 4096), "The most requests that run at once.")
    block_size: int = RESOURCES.option(64, Integer(16, 4096, step=16), "Tokens in a block of the KV cache.")
    prefill_chunk_size: int | None = RESOURCES.option(
        None,
        Integer(1, 2**20),
        "The most prompt tokens in one pass of the model. Unless given, 256 on the CPU and 2048 on a GPU.",
    )
    kv_cache_memory: int | None = RESOURCES.option(
        None,
        ByteSize(),
        "The most memory that the KV cache may grow to. Unless given, enough for batch_size full contexts, "
        "within half of the free memory.",
    )
    num_threads: int | None = RESOURCES.option(
        None,
        Integer(1, 256),
        "Threads for the CPU ops. Unless given, the physical cores within the process's affinity and quota.",
    )

    config: str | None = FILES.option(
        None, Location("a path"), "A YAML file of these options. Options given directly override it."
    )
    prompt: str | None = FILES.option(
        None,
        Text(),
        "Answer this one prompt, streaming to standard output. Piped text follows it. "
        "Read by the command only.",
    )
    prompt_template: str | None = FILES.option(
        None,
        Text(),
        "Makes each prompt of a data file from this text, in which {NAME} stands for the line's value of "
        "that name. Read by the command only.",
        effect="answer",
    )
    output_details: bool = FILES.option(
        False,
        Boolean(),
        "Add token_ids, logprobs, finish_reason and stats to each output line. Read by the command only.",
    )
    trace: str | None = FILES.option(
        None, Location("a path"), "Add one JSON line to this file for each step of each request."
    )
    verbose: bool = FILES.option(False, Boolean(), "Print each step's draft and verdict to standard error.")
    color: bool = FILES.option(
        False, Boolean(), "Show drafted text in green as an answer streams. Read by the command only."
    )
    resume: bool = FILES.option(
        False, Boolean(), "Go on from the last finished line of the output file. Read by the command only."
    )
    benchmark: bool = FILES.option(
        False,
        Boolean(),
        "Decode every answer to its full length. The command then prints the input length, output length, "
        "batch size, tokens a second (IPS) and requests a second (QPS).",
        effect="answer",
    )


# A dataclass lists its last base's fields first, so a mistyped name suggests one of ours before PaddleNLP's.
@dataclass(kw_only=True)
class PredictorArgument(PaddleNLPFlags, _OwnOptions):
    """How to load and run a model, and the settings that its requests start from."""

    def __post_init__(self) -> None:
        if self.config is not None:
            config = read_config(self.config, options_of(PredictorArgument, ModelArgument))
            for name, value in _beneath(config, self).items():
                setattr(self, name, value)
        if self.speculative_config is not None:
            for name, value in with_speculative_config(_given_values(self)).items():
                setattr(self, name, value)
            self.speculative_config = None  # arguments that mean the same are then equal
        super().__post_init__()


_ALL_OPTIONS = options_of(PredictorArgument)


def reference_files(arguments: PredictorArgument) -> dict[str, str]:
    """Their paths, by the names that a message would give them."""
    paths = [arguments.reference] if isinstance(arguments.reference, str) else arguments.reference or ()
    return numbered("reference", paths)


def written_files(arguments: PredictorArgument) -> Paths:
    """The files that a loaded model writes, whatever the command."""
    memory = None if arguments.draft_memory == "none" else arguments.draft_memory
    return {"trace": arguments.trace, "draft_memory": memory}


def _given_values(arguments: PredictorArgument) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in given_names(arguments)}


def _beneath(weaker: Mapping[str, Any], arguments: PredictorArgument) -> dict[str, Any]:
    """What a weaker source of options adds to those that were given."""
    given = _given_values(arguments)
    return {
        name: value
        for name, value in layered(weaker, given).items()
        if name in _ALL_OPTIONS and name not in given
    }


def with_model_defaults(arguments: PredictorArgument, own: Mapping[str, Any]) -> PredictorArgument:
    """A copy in which the model's `own` settings replace our defaults. They still don't count as given.

    Its verifier goes by our name, which is the only one that the engine knows.
    """
    filled = copy.copy(arguments)
    vars(filled).update(_beneath(own, arguments))
    if is_alias(filled.speculate_verify_strategy):
        vars(filled).update(meaning_of(filled.speculate_verify_strategy, filled.speculate_verify_options))
    return filled


def request_settings(shared: PredictorArgument, overrides: Mapping[str, object]) -> GenerationSettings:
    """The shared settings with one request's changes. A value of None changes nothing.

    The result's seed is the request's own or None, never the shared one from which others derive.
    """
    refuse_unknown(overrides, REQUEST_OPTIONS, "request setting", _ALL_OPTIONS)
    values = {name: getattr(shared, name) for name in REQUEST_OPTIONS}
    values.update(seed=None, ignore_eos=shared.ignore_eos or shared.benchmark)
    own: dict[str, Any] = {
        name: REQUEST_OPTIONS[name].checked(name, value)
        for name, value in overrides.items()
        if value is not None
    }
    own = without_alias(own)
    settings = layered(values, own)
    if settings["speculate_verify_strategy"] == shared.speculate_verify_strategy:
        given = own.get("speculate_verify_options", {})
        settings["speculate_verify_options"] = shared.speculate_verify_options | given
    return GenerationSettings(**settings)


@dataclass(kw_only=True)
class ModelArgument(PaddleNLPModelFlags):
    """The files of a run, under the name that PaddleNLP gives this class."""

    data_file: str | None = FILES.option(
        None,
        Location("a path"),
        "Prompts to answer: JSON Lines, one JSON array, CSV, TSV or an OpenAI batch. - is standard input.",
    )
    encoding: str | None = FILES.option(
        None, Encoding(), "Of the data file. Unless given it is Unicode, or for CSV and TSV is detected."
    )
    output_file: str = FILES.option(
        "output.json",
        Location("a path"),
        "Where a data file's answers go: as CSV or TSV if so named, or else as JSON Lines.",
    )
