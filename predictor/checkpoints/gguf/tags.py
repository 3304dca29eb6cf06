"""Which of a repository's GGUF files a tag means, as in llama.cpp's and Ollama's OWNER/REPOSITORY:Q4_K_M."""

import re
from collections.abc import Iterable, Sequence

from predictor.checkpoints.files import has_gguf_suffix
from predictor.checkpoints.gguf.file import part_names
from predictor.errors import PredictorError

_NO_CHOICE = (None, "", "latest")  # Ollama writes the last for a name without a tag
# These three are for names in lower case.
_ENDING = re.compile(r"(-\d{5}-of-\d{5})?(\.gguf)?\Z")
_QUANTIZATION = re.compile(
    r"(?<![a-z0-9])(?:ud-)?(?:[it]?q\d(?:_[a-z0-9]{1,3})*|(?:b?f|fp)(?:16|32)|(?:mx|nv)fp4(?:_moe)?)(?![a-z0-9])"
)
_COMPANION = re.compile(r"mmproj|\A(mtp|eagle3|dflash|dspark)-")  # projectors and draft heads
_UNSLOTH_DYNAMIC = "ud-"  # a recipe of its own, so a repository may have both UD-Q4_K_M and Q4_K_M
_MOST_LISTED = 40


def models_among(names: Iterable[str]) -> list[str]:
    """Each by its file, or by its first part."""
    return sorted({part_names(name)[0] for name in names if has_gguf_suffix(name) and _is_model(name)})


def matches(models: Sequence[str], tag: str | None) -> list[str]:
    """Those with the tag as their path; failing that as its end, or else as their quantization."""
    if tag is None or tag.lower() in _NO_CHOICE:
        return list(models)
    tag = tag.lower()
    return (
        [model for model in models if model.lower() == tag]
        or [model for model in models if is_named(model, tag)]
        or [model for model in models if _quantization(model) in (tag, _UNSLOTH_DYNAMIC + tag)]
    )


def is_named(model: str, tag: str | None) -> bool:
    """Whether the file's path ends in the tag, by whole words."""
    ending = rf"(\A|[-./])(?<![-./]{_UNSLOTH_DYNAMIC}){re.escape(_stem(tag or ''))}\Z"
    return bool(tag and re.search(ending, _stem(model)))


def choose(repository: str, models: Sequence[str], tag: str | None) -> str:
    found = matches(models, tag)
    if len(found) == 1:
        return found[0]
    if not models:
        mend = f"leave out :{tag:.80}, or name" if tag else "name"
        raise PredictorError(f"{repository} holds no GGUF model; {mend} a repository that does")
    tags = [_tag_for(model, models) for model in found or models]
    listed = ", ".join(tags[:_MOST_LISTED]) + (" and more" if len(tags) > _MOST_LISTED else "")
    example = min(tags, key=lambda own: "Q8_0" not in own.upper())
    fault = "several GGUF models" if found else "no GGUF model"
    fault += "" if found == models else f" for {tag!r:.80}"
    raise PredictorError(
        f"{repository} has {fault}; choose one, as in {repository}:{example}, from: {listed}"
    )


def _is_model(name: str) -> bool:
    base = name.rpartition("/")[2].lower()
    # A model that was quantized with an importance matrix may say so too.
    return not _COMPANION.search(base) and not ("imatrix" in base and _quantization(base) is None)


def _stem(name: str) -> str:
    return _ENDING.sub("", name.lower(), count=1)


def _quantization(model: str) -> str | None:
    """The last in its path: an earlier one is what it was made from, or its folder's."""
    found: list[str] = _QUANTIZATION.findall(_stem(model))
    return found[-1] if found else None


def _tag_for(model: str, models: Sequence[str]) -> str:
    short = (_quantization(model) or "").upper()
    return short if short and matches(models, short) == [model] else model
