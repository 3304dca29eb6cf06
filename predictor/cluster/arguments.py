"""The options that spread a run over Ray workers, and those that can't be spread."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from predictor.arguments import PredictorArgument, reference_files
from predictor.errors import PredictorError
from predictor.options.declaration import CheckedOptions, Group
from predictor.options.kinds import Integer

RAY = Group("Ray", "speed")
WORKER_COUNTS = Integer(1, 4096)


class Address:
    accepts = "the HOST:PORT of a cluster's head, such as 127.0.0.1:6379"

    def normalise(self, value: object) -> str:
        match = re.fullmatch(r"(?:[\w.-]+|\[[0-9a-fA-F:.]+\]):(\d{1,5})", str(value), re.ASCII)
        if match is None or not 0 < int(match[1]) < 2**16:
            raise ValueError
        return match[0]


@dataclass(kw_only=True)
class ClusterArgument(CheckedOptions):
    ray_address: str | None = RAY.option(
        None,
        Address(),
        "A Ray cluster of your own, of which this machine is a node. Unless given, a private one is started "
        "on 127.0.0.1.",
    )

    def _require_for_address(self, name: str) -> None:
        if self.ray_address is not None and getattr(self, name) is None:
            raise PredictorError(f"ray_address needs {name}; give that too, or leave it out")


@dataclass(kw_only=True)
class RayDataArgument(ClusterArgument):
    ray_workers: int | None = RAY.option(
        None, WORKER_COUNTS, "Spread the data file over this many Ray workers, each with a copy of the model."
    )

    def __post_init__(self) -> None:
        self._require_for_address("ray_workers")


@dataclass(kw_only=True)
class RayServeArgument(ClusterArgument):
    ray_replicas: int | None = RAY.option(
        None, WORKER_COUNTS, "Serve from this many Ray Serve replicas, each with a copy of the model."
    )

    def __post_init__(self) -> None:
        self._require_for_address("ray_replicas")


def refuse_single_process_options(arguments: PredictorArgument, flag: str) -> None:
    """`flag` is the option that asked for workers."""
    in_use = {
        "trace": arguments.trace,
        "verbose": arguments.verbose,
        "draft_memory": arguments.draft_memory not in (None, "none"),
    }
    for name, value in in_use.items():
        if value:
            raise PredictorError(f"{name} is written by one process only; leave it out, or leave out {flag}")
    for path in reference_files(arguments).values():
        if path.startswith(("/dev/stdin", "/dev/fd/")) or (os.path.exists(path) and _is_pipe(path)):
            raise PredictorError(f"with {flag}, each worker reads the reference {path}; save it to a file")


def _is_pipe(path: str) -> bool:
    return not os.path.isfile(path) and not os.path.isdir(path)
