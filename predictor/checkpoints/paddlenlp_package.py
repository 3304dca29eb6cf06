"""The optional paddlenlp package, imported late and kept quiet."""

import contextlib
import importlib
import importlib.util
import io
import logging
import warnings
from collections.abc import Iterator
from typing import Any

from predictor.errors import PredictorError, one_line
from predictor.installation import extra_command


def how_to_install() -> str:
    return f"run {extra_command('paddlenlp')}"


def is_installed() -> bool:
    spec = importlib.util.find_spec("paddlenlp")
    return spec is not None and spec.origin is not None  # any folder of that name has a spec


def import_paddlenlp(module: str) -> Any:
    """`module` is a name in our own code, such as "transformers", and never one from a model's files."""
    importlib.import_module("predictor.ops.framework")  # Paddle first, without its noise
    try:
        with quiet_paddlenlp(), contextlib.redirect_stdout(io.StringIO()):
            return importlib.import_module(f"paddlenlp.{module}")
    except Exception as error:  # with the wrong versions of its dependencies it raises all sorts
        raise PredictorError(f"paddlenlp does not import ({one_line(error)}); {how_to_install()}") from error


@contextlib.contextmanager
def quiet_paddlenlp() -> Iterator[None]:
    """Hides its log and warnings. Its download bars stay."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    logger = logging.getLogger("PaddleNLP")
    logger.addFilter(drop)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.removeFilter(drop)
