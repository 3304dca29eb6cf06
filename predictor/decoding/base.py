"""How a decode strategy is declared."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from predictor.drafters._entry import Setup
from predictor.drafters._source import Source
from predictor.verifiers.base import Verifier


class DecodingEntry(NamedTuple):
    """A file in this folder gives a value of decode_strategy its meaning by naming one of these `ENTRY`.

    Its source takes the drafter's place for the requests that choose it. It is asked at each step that emits,
    the first too, and no policy or setting cuts its drafts.
    """

    # From the target's config.json too. If it raises PredictorError, that is what such a request gets.
    create: Callable[[Setup, Mapping[str, Any]], Source]
    verifier: type[Verifier]  # unless the request names another
    drafts: str  # for the start-up line: what it drafts,
    acceptance: str  # and how its own verifier treats that
