"""The check that the product makes whenever it starts on a GPU. Its seconds include loading the kernels."""

from benchmarks.cuda.stand_in import cpu_ops
from predictor.ops.start_check import check_against


def checks(rig):
    cpu = cpu_ops(rig.setup["cpu_library"])
    rig.ops.free_memory()  # starts CUDA, as the product does first
    yield "a tiny model against the CPU kernels", lambda: check_against(rig.ops, cpu)
