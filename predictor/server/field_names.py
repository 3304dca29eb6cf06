"""The names that clients give to our settings, and those of the features that we lack."""

from typing import Any

# A setting also answers to its own name. Where a request gives several names, the first here wins.
ALIASES = {
    "n_predict": "max_length",
    "max_completion_tokens": "max_length",
    "max_tokens": "max_length",
    "min_tokens": "min_length",
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "penalty_window",
    "speculative.n_max": "speculate_max_draft_token_num",
    "speculative.n_min": "speculate_min_draft_token_num",
    "speculative.p_min": "speculate_min_confidence",
}

SAMPLER_ORDERS = {  # by temperature_last
    True: ["penalties", "top_k", "top_p", "min_p", "temperature"],
    False: ["penalties", "temperature", "top_k", "min_p", "top_p"],
}

# Fields that would change the answer, each with the values at which it does not. So does null.
_NOTHING: tuple[Any, ...] = ("", [], {})
LACKING: dict[str, tuple[Any, ...]] = {
    "tools": _NOTHING,
    "functions": _NOTHING,
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({}, {"type": "text"}),
    "json_schema": (),
    "grammar": _NOTHING,
    "structured_outputs": _NOTHING,
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "modalities": (["text"],),
    "audio": (),
    "image_data": _NOTHING,
    "web_search_options": (),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "chat_template_kwargs": _NOTHING,
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "echo": (False,),
    "suffix": _NOTHING,
    "best_of": (1,),
    "use_beam_search": (False,),
    "stop_token_ids": _NOTHING,
    "bad_words": _NOTHING,
    "allowed_token_ids": (),
    "logits_processors": _NOTHING,
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "truncate_prompt_tokens": (),
    "prompt_embeds": (),
    "documents": _NOTHING,
    "lora": _NOTHING,
    "typical_p": (1,),
    "tfs_z": (1,),
    "top_a": (0,),
    "top_n_sigma": (-1, 0),
    "mirostat": (0,),
    "dynatemp_range": (0,),
    "xtc_probability": (0,),
    "dry_multiplier": (0,),
    "adaptive_target": (-1,),
    "min_keep": (0, 1),
    "n_indent": (0,),
    "t_max_predict_ms": (-1, 0),
    "post_sampling_probs": (False,),
    "response_fields": _NOTHING,
    "parse_special": (True,),
}
