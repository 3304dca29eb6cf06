"""Each CUDA op against a reference in numpy, at sizes that reach every kernel and every edge of one."""

from functools import partial

from benchmarks.cuda import (
    check_attention,
    check_experts,
    check_products,
    check_programs,
    check_recurrence,
    check_sampling,
)


def checks(rig):
    for module in (
        check_products,
        check_attention,
        check_experts,
        check_programs,
        check_recurrence,
        check_sampling,
    ):
        for name, check in vars(module).items():
            if name.startswith("check_"):
                yield name.removeprefix("check_"), partial(check, rig.ops)
