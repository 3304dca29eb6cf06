// Every op's signature, for both libraries. The file that includes this one has the functions, and defines
// OP_NAME(name) and DEVICE_ATTRIBUTES, which end each op's own.
#pragma once

// Expands the name, which PD_BUILD_OP itself would take as it is spelt.
#define BUILD_OP(name) PD_BUILD_OP(name)

BUILD_OP(OP_NAME(pack))
    .Inputs({"packed", "source"})
    .Outputs({"filled"})
    .Attrs({"format: int", "inputs: int", "first_row: int", DEVICE_ATTRIBUTES})
    .SetInplaceMap({{"packed", "filled"}})
    .SetKernelFn(GUARDED_KERNEL(Pack));

// It writes the caches among its operands. Ops only ever run eagerly, so Paddle need not be told.
BUILD_OP(OP_NAME(run))
    .Inputs({paddle::Vec("operands")})
    .Outputs({"result", "tapped"})
    .Attrs({"indices: std::vector<int>", DEVICE_ATTRIBUTES})
    .SetKernelFn(GUARDED_KERNEL(Run));

BUILD_OP(OP_NAME(move_slots))
    .Inputs({"cache", "moves"})
    .Outputs({"written"})
    .Attrs({DEVICE_ATTRIBUTES})
    .SetInplaceMap({{"cache", "written"}})
    .SetKernelFn(GUARDED_KERNEL(MoveSlots));

BUILD_OP(OP_NAME(sample))
    .Inputs({"logits", "settings", "tokens", "biases", "masks"})
    .Outputs({"summary"})
    .Attrs({"top_count: int", "asked_width: int", DEVICE_ATTRIBUTES})
    .SetKernelFn(GUARDED_KERNEL(Sample));

BUILD_OP(OP_NAME(read_memory))
    .Inputs({"buffer"})
    .Outputs({"checksum"})
    .Attrs({DEVICE_ATTRIBUTES})
    .SetKernelFn(GUARDED_KERNEL(ReadMemory));
