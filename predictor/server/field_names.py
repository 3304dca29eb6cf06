"""The names that clients give to our settings, and those of the features that we lack."""

from collections.abc import Callable
from typing import Any

from predictor.arguments import MAX_TOKENS, REQUEST_OPTIONS, GenerationSettings, PredictorArgument
from predictor.options.declaration import options_of

# A setting also answers to its own name. Where a request gives several names, the first here wins.
ALIASES = {
    "n_predict": "max_length",
    "max_completion_tokens": "max_length",
    "max_tokens": "max_length",
    "max_new_tokens": "max_length",
    "max_output_tokens": "max_length",
    "num_predict": "max_length",
    "min_tokens": "min_length",
    "min_new_tokens": "min_length",
    "stop_sequences": "stop",
    "random_seed": "seed",
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "penalty_window",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_grammar": "grammar",
    "guided_choice": "choices",
    "ebnf": "grammar",
    "speculative.n_max": "speculate_max_draft_token_num",
    "speculative.n_min": "speculate_min_draft_token_num",
    "speculative.p_min": "speculate_min_confidence",
}
SETTING_OF = ALIASES | {name: name for name in REQUEST_OPTIONS}
START_UP_ONLY = options_of(PredictorArgument).keys() - REQUEST_OPTIONS.keys() - {"prompt", "verbose", "mode"}

# The protocols' special integers for a field, as our values. None leaves the setting alone.
_SPECIAL_OF_SETTING: dict[str, dict[int, int | None]] = {
    "max_length": {-1: None, -2: MAX_TOKENS},
    "penalty_window": {-1: MAX_TOKENS},
    "top_k": {-1: 0},
    "seed": {-1: None, 2**32 - 1: None},
}
SPECIAL_VALUES = {field: _SPECIAL_OF_SETTING.get(setting, {}) for field, setting in SETTING_OF.items()}
SPECIAL_VALUES["n_predict"] = SPECIAL_VALUES["n_predict"] | {0: 1}
WRAPPED_SEEDS = range(-(2**63), 2**64)  # any signed or unsigned 64 bits, which are taken modulo 2**63

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
LACKING_IN_MESSAGES = ("function_call", "audio")

EMPTY: tuple[Any, ...] = ("", [], {})

# Settings that only a conversation has, each with the values that other routes let pass.
OF_CHATS: dict[str, tuple[Any, ...]] = {
    "tools": EMPTY,
    "tool_choice": ("none", "auto"),
    "system_prompt": EMPTY,
    "chat_template_kwargs": EMPTY,
    "reasoning_effort": ("none",),
    "continue_final_message": (False,),
    "add_generation_prompt": (True,),
}
# Settings that clients send empty to mean none.
OFF_IF_EMPTY = ("regex", "grammar", "choices", "tools", "system_prompt", "chat_template_kwargs")

SAMPLER_ORDERS = {  # by temperature_last
    True: ["penalties", "top_k", "top_p", "min_p", "temperature"],
    False: ["penalties", "temperature", "top_k", "min_p", "top_p"],
}

# Those of llama.cpp's samplers that only its order has, with whether each is on.
RARE_SAMPLERS: dict[str, Callable[[GenerationSettings], bool]] = {
    "dry": lambda own: own.dry_multiplier > 0 and own.dry_penalty_last_n != 0,
    "top_n_sigma": lambda own: own.top_n_sigma > 0,
    "typ_p": lambda own: own.typical_p < 1,
    "xtc": lambda own: own.xtc_probability > 0 and own.xtc_threshold <= 0.5,
}
WHOLE_ORDER = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]

# Fields that would change the answer, each with the values at which it does not. So does null.
LACKING: dict[str, tuple[Any, ...]] = {
    "functions": EMPTY,
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "image_data": EMPTY,
    "web_search_options": (),
    "verbosity": ("medium",),
    "suffix": EMPTY,
    "best_of": (1,),
    "use_beam_search": (False,),
    "bad_words": EMPTY,
    "allowed_token_ids": (),
    "logits_processors": EMPTY,
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "truncate_prompt_tokens": (),
    "prompt_embeds": (),
    "documents": EMPTY,
    "lora": EMPTY,
    "tfs_z": (1,),
    "top_a": (0,),
    "adaptive_target": (-1,),
    "n_indent": (0,),
    "t_max_predict_ms": (-1, 0),
    "post_sampling_probs": (False,),
    "response_fields": EMPTY,
    "parse_special": (True,),
    "grammar_lazy": (False,),
    "reasoning_format": ("auto", "deepseek"),
    # vLLM's and SGLang's
    "guided_whitespace_pattern": EMPTY,
    "include_reasoning": (True,),
    "prompt_logprobs": (),
    "logprob_token_ids": EMPTY,
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "repetition_detection": EMPTY,
    "thinking_token_budget": (-1,),
    "enable_thinking": (),
    "watermarking": (False,),
    "structural_tag": EMPTY,
    "no_stop_trim": (False,),
    # transformers'
    "num_beams": (1,),
    "num_return_sequences": (1,),
    "no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "penalty_alpha": (0,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "guidance_scale": (1,),
    "bad_words_ids": EMPTY,
    "suppress_tokens": EMPTY,
    "sequence_bias": EMPTY,
    "stop_strings": EMPTY,
    "eos_token_id": EMPTY,
    "max_time": (),
    # Where other servers take a system prompt, or all the settings
    "system": EMPTY,
    "options": EMPTY,
    "parameters": EMPTY,
    "sampling_params": EMPTY,
    "extra_body": EMPTY,
}
