"""The text model of a multimodal checkpoint."""

from typing import Any

# Those that run their text model unchanged on a prompt without images. PaliGemma, for one, does not.
_WRAPPERS = {
    "gemma3": "gemma3_text",
    "idefics3": "llama",
    "internvl": "qwen2",
    "llava": "llama",
    "llava_next": "llama",
    "llava_onevision": "qwen2",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "smolvlm": "llama",
}
_INHERITED = ("tie_word_embeddings", "quantization_config")
# LLaVA's configs leave out the sizes that Llama has by default.
_LLAMA_SIZES = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}


def wrappers_of(model_type: str) -> list[str]:
    """The classes that usually hold such a text model, but for their capitals and underscores."""
    return [f"{wrapper}ForConditionalGeneration" for wrapper, own in _WRAPPERS.items() if own == model_type]


def text_config(raw: dict[str, Any]) -> dict[str, Any]:
    """Any other config is returned as it is."""
    wrapper, nested = raw.get("model_type"), raw.get("text_config")
    if not isinstance(wrapper, str) or wrapper not in _WRAPPERS or not isinstance(nested, dict):
        return raw
    inherited = {key: raw[key] for key in _INHERITED if raw.get(key)}
    config = {"model_type": _WRAPPERS[wrapper], **nested, **inherited, "architectures": None}
    sizes = _LLAMA_SIZES | {"intermediate_size": 14336} if config["model_type"] == "mistral" else _LLAMA_SIZES
    return sizes | config if config["model_type"] in ("llama", "mistral") else config
