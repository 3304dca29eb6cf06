"""Checked values from config.json."""

from collections.abc import Mapping
from typing import Any

from predictor.errors import PredictorError

MAX_CONTEXT = 2**31 - 1


def size(
    settings: Mapping[str, Any], key: str, limit: int, default: int | None = None, least: int = 1
) -> int:
    value = default if settings.get(key) is None else settings[key]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= limit:
        raise invalid(key, value, f"a whole number from {least} to {limit}")
    return value


def positive(settings: Mapping[str, Any], key: str, default: float | None = None) -> float:
    value = default if settings.get(key) is None else settings[key]
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1e-37 < value < 1e38:
        raise invalid(key, value, "a positive number in float32's range")
    return float(value)


def switch(settings: Mapping[str, Any], key: str, default: bool = False) -> bool:
    value = default if settings.get(key) is None else settings[key]
    if value not in (True, False):
        raise invalid(key, value, "true or false")
    return bool(value)


def invalid(key: str, value: object, wanted: str) -> PredictorError:
    found = "missing" if value is None else f"{value!r:.60}"
    return PredictorError(f"{key} in config.json is {found}; it must be {wanted}")


def unsupported(key: str, value: object) -> PredictorError:
    return PredictorError(
        f"config.json sets {key} to {value!r:.60}, which is not supported; use a model without that setting"
    )
