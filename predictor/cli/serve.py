"""`predictor serve`: answers OpenAI's and llama.cpp's clients over HTTP."""

from __future__ import annotations

import importlib.util
import logging
from collections.abc import Sequence
from typing import Any

from predictor.arguments import ModelArgument, PredictorArgument
from predictor.cli.console import say
from predictor.cli.flags import parse_flags
from predictor.cluster.arguments import RayServeArgument
from predictor.errors import PredictorError
from predictor.installation import extra_command
from predictor.options.declaration import CheckedOptions
from predictor.server.arguments import DEFAULT_SLOTS, ServerArgument
from predictor.server.ray_replicas import serve_replicas

# Flags of predicting that a server has no use for, each with what to do instead.
REFUSED = {
    **dict.fromkeys(("prompt", "data_file", "prompt_template", "encoding"), "send prompts as requests"),
    **dict.fromkeys(("output_file", "output_details", "color", "resume"), "answers go to the clients"),
    **dict.fromkeys(("trace", "verbose"), "a server logs no text, so trace with `predictor --prompt`"),
    "benchmark": "use `predictor bench`, or send ignore_eos",
}
ABOUT = (
    "Serves a model to OpenAI's and llama.cpp's clients. It takes the flags of `predictor`, and those of "
    "generation are the defaults of its requests. --batch_size is the number of slots, "
    f"{DEFAULT_SLOTS} unless given. These flags are refused: {', '.join(REFUSED)}."
)
_PACKAGES = ("fastapi", "uvicorn", "prometheus_client")


def run(words: Sequence[str]) -> int:
    arguments, server, ray_options = parse_arguments(words, RayServeArgument)
    if missing := [name for name in _PACKAGES if importlib.util.find_spec(name) is None]:
        raise PredictorError(f"serving needs {missing[0]}; run {extra_command('server')}")
    if ray_options.ray_replicas is not None:
        return serve_replicas(arguments, server, ray_options, say)
    if arguments.draft_memory not in (None, "none") and len(set(server.api_keys)) != 1:
        logging.getLogger("predictor").warning(
            "the draft_memory file is left unused, as it would show one client's text to another; "
            "give exactly one --api_key, or leave it out"
        )
    from predictor.server.standalone import serve

    serve(arguments, server, say)
    return 0


def parse_arguments(words: Sequence[str], *more: type[CheckedOptions]) -> tuple[Any, ...]:
    """The PredictorArgument, the ServerArgument, and one object for each of `more`."""
    given = parse_flags(
        words, "predictor serve", ABOUT, ServerArgument, *more, PredictorArgument, ModelArgument
    )
    for name, mend in REFUSED.items():
        if given.values.get(name) not in (None, False):
            raise PredictorError(f"{name} is not for `predictor serve`: {mend}; leave it out")
    arguments = given.build(PredictorArgument, batch_size=DEFAULT_SLOTS)
    return (arguments, given.build(ServerArgument), *map(given.build, more))
