"""The configurations that a benchmark runs, each with the plain decoding that it is held against."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from predictor.arguments import PredictorArgument
from predictor.evaluation.sweeps import Config
from predictor.options.built_in import built_in_names
from predictor.options.declaration import options_of


@dataclass(frozen=True)
class Side:
    name: str
    arguments: PredictorArgument
    baseline: str  # the name of its plain side
    seed_shift: int = 0
    config: Config | None = None  # None for plain decoding


def plain_arguments(values: Mapping[str, Any]) -> PredictorArgument:
    kept = {name: value for name, value in values.items() if not name.startswith(("speculate_", "draft_"))}
    if kept.get("decode_strategy") in built_in_names("decoding"):
        del kept["decode_strategy"]
    return PredictorArgument(**kept, speculate_method="none")


def plan_sides(configs: Sequence[Config], noise_floor: bool) -> list[Side]:
    """Configs that differ only in how they speculate share one plain side, which comes before them."""
    sides: list[Side] = []
    for config in configs:
        name, given = config.name, config.values
        values = {key: value for key, value in given.items() if key in options_of(PredictorArgument)}
        plain = plain_arguments(values)
        baseline = next((side.baseline for side in sides if side.arguments == plain), None)
        if baseline is None:
            baseline = f"plain for {name}" if sides else "plain"
            sides.append(Side(baseline, plain, baseline))
            if noise_floor:
                sides.append(Side(f"{baseline}, other seed", plain, baseline, seed_shift=1))
        unique = f"{name} (config)" if any(side.name == name for side in sides) else name
        sides.append(Side(unique, PredictorArgument(**values), baseline, config=config))
    return sides


def in_turn(count: int, round_index: int) -> list[int]:
    """The order of `count` sides in one round. It rotates, so that none always runs first."""
    return [(round_index + offset) % count for offset in range(count)]
