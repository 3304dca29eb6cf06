"""Groups a benchmark's sides into curves, and the curves by drafter, for the plot."""

import math
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

MOST_IN_ONE_PANEL = 8  # sides, beyond which each drafter gets its own
MOST_DRAFTERS = 4


class Point(NamedTuple):
    side: str
    value: str  # of the name that the curve follows


class Curve(NamedTuple):
    label: str
    follows: str  # the swept name; empty for a lone side
    verifier: str
    points: list[Point]


def curves_by_drafter(sides: Sequence[Mapping[str, Any]]) -> dict[str, list[Curve]]:
    """Of the sides that speculate. If they are best seen together, the only key is empty."""
    plain = {side["baseline"] for side in sides}
    own = [side for side in sides if side["name"].removesuffix(", other seed") not in plain]
    groups: dict[str, list[Mapping[str, Any]]] = {}
    for side in own:
        groups.setdefault(_drafter(side), []).append(side)
    if len(own) <= MOST_IN_ONE_PANEL or not 1 < len(groups) <= MOST_DRAFTERS:
        return {"": _curves(own)}
    return {drafter: _curves(group) for drafter, group in groups.items()}


def _drafter(side: Mapping[str, Any]) -> str:
    arguments = side["arguments"]
    name, model = side.get("drafter") or arguments["speculate_method"], arguments["draft_model_name_or_path"]
    return (
        f"{name} with {PurePath(model).name} {arguments['draft_model_quant_type']}".strip()
        if model
        else str(name)
    )


def _is_number(typed: str) -> bool:
    try:
        return math.isfinite(float(typed))
    except ValueError:
        return False


def _curves(sides: Sequence[Mapping[str, Any]]) -> list[Curve]:
    """A curve follows the last swept name that has numbers. Its sides agree in the config and the rest."""
    sources = {side["name"]: side.get("config", side["name"]) for side in sides}
    stems = {source: PurePath(source).name.removesuffix(".yaml") for source in sources.values()}
    if len(set(stems.values())) < len(stems):
        stems = {source: source.removesuffix(".yaml") for source in stems}
    # What all sides have in common says nothing.
    settings = [set(side.get("swept", {}).items()) for side in sides]
    common = set.intersection(*settings) if settings else set()
    curves: dict[tuple[object, ...], Curve] = {}
    for side in sides:
        source, swept = sources[side["name"]], dict(side.get("swept", {}))
        numeric = [name for name, typed in swept.items() if _is_number(typed) and (name, typed) not in common]
        follows = numeric[-1] if numeric else ""
        value, verifier = swept.pop(follows, ""), side.get("verifier", side["name"])
        words = [
            typed if name in ("speculate_verify_strategy", "speculate_method") else f"{brief(name)}={typed}"
            for name, typed in swept.items()
            if (name, typed) not in common
        ]
        if len(stems) > 1:
            words.insert(0, stems[source])
        label = " ".join(words) or (verifier if follows else side["name"])
        curve = curves.setdefault((source, follows, *swept.items()), Curve(label, follows, verifier, []))
        curve.points.append(Point(side["name"], value))
    for curve in curves.values():
        curve.points.sort(key=lambda point: float(point.value or 0))
    return list(curves.values())


def brief(name: str) -> str:
    return name.removeprefix("speculate_")
