"""References: texts that an answer will probably resemble."""

from predictor.errors import PredictorError
from predictor.options import is_unicode

MOST_CHARACTERS = 16 << 20  # of one request's references together


def reference_texts(value: object) -> tuple[str, ...]:
    """A string, a list of strings or None, with "\\n" line ends and without the blank ones."""
    texts = [] if value is None else [value] if isinstance(value, str) else value
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str | None) for text in texts):
        raise PredictorError("reference must be a string or a list of strings")
    kept = [text for text in texts if text and not text.isspace()]
    if sum(map(len, kept)) > MOST_CHARACTERS:
        raise PredictorError(
            f"reference is over the limit of {MOST_CHARACTERS} characters; give only the relevant part"
        )
    if not all(map(is_unicode, kept)):
        raise PredictorError("reference holds half of a surrogate pair, such as a cut emoji; remove it")
    return tuple(text.removeprefix("\ufeff").replace("\r\n", "\n") for text in kept)
