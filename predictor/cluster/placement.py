"""What each worker asks Ray for, and how it settles in where Ray puts it."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from predictor.arguments import PredictorArgument
from predictor.errors import PredictorError


@dataclass(frozen=True)
class Placement:
    arguments: PredictorArgument
    cpus: int
    gpus: int
    sharers: int | None  # in a private cluster, how many workers divide the machine's cores
    folder: str

    @property
    def resources(self) -> dict[str, Any]:
        return {"num_cpus": self.cpus, "num_gpus": self.gpus}

    def settle(self) -> PredictorArgument:
        """Runs in the worker, and gives the arguments to load its model with."""
        from predictor.ops.machine import usable_cores

        with contextlib.suppress(OSError):  # a node without the folder can still use other paths
            os.chdir(self.folder)
        arguments = copy.copy(self.arguments)
        if arguments.num_threads is None:
            cores = usable_cores()
            share = cores // self.sharers if self.sharers else min(cores, self.cpus)
            arguments.num_threads = min(max(share, 1), 256)
        if not self.gpus:
            arguments.device = "cpu"
        return arguments


def place(arguments: PredictorArgument, workers: int, is_private: bool) -> Placement:
    import ray

    known = ray.nodes()  # type: ignore[no-untyped-call]
    nodes = [node["Resources"] for node in known if node["Alive"]]
    return divide(nodes, arguments, workers, is_private)


def divide(
    nodes: Sequence[Mapping[str, float]], arguments: PredictorArgument, workers: int, is_private: bool
) -> Placement:
    """Refuses workers that don't fit, for which Ray would wait for ever."""
    all_gpus = sum(int(node.get("GPU", 0)) for node in nodes)
    gpus = int(arguments.device == "gpu" or (arguments.device is None and all_gpus > 0))
    if gpus and all_gpus < workers:
        raise PredictorError(
            f"each of the {workers} workers needs a GPU, and the cluster has {all_gpus}; "
            "ask for fewer, or use device cpu"
        )
    if is_private:  # it was started with one nominal CPU for each worker
        return Placement(arguments, 1, gpus, workers, os.getcwd())

    def room(cpus: int) -> float:
        return sum(min(node.get("CPU", 0) // cpus, node.get("GPU", 0) if gpus else workers) for node in nodes)

    choices = [arguments.num_threads] if arguments.num_threads else range(1 if gpus else 256, 0, -1)
    for cpus in choices:
        if room(cpus) >= workers:
            return Placement(arguments, cpus, gpus, None, os.getcwd())
    raise PredictorError(
        f"the cluster has CPUs for {room(choices[-1]):.0f} of the {workers} workers at num_threads "
        f"{choices[-1]}; ask for fewer of either, or add nodes"
    )
