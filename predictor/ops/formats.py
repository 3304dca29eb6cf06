"""The formats of a weight matrix, in the order of custom_ops/common/formats.h, which describes them."""

from typing import NamedTuple


class Layout(NamedTuple):
    bits: int  # of a weight, or of its code
    field_bytes: int = 0  # what a block's scales come from, as the CPU holds it
    block_bytes: int = 0  # as a file stores a block; 0 if none does
    block: int = 32  # its inputs. A matrix has whole blocks, if these are longer than 32
    scale_run: int = 32  # inputs that share a scale
    has_offsets: bool = False
    has_table: bool = False

    @property
    def is_integer(self) -> bool:
        return self.bits < 16


LAYOUTS = {
    "float32": Layout(32),
    "bfloat16": Layout(16),
    "float16": Layout(16),
    "int8": Layout(8, 2, 34),
    "int6": Layout(6, 2),
    "int4": Layout(4, 2, 18),
    "int1": Layout(1, 2, 18, 128, 128),
    "Q2_0": Layout(2, 2, 18, 64),
    "Q2_K": Layout(2, 20, 84, 256, 16, has_offsets=True),
    "Q3_K": Layout(3, 18, 110, 256, 16),
    "Q4_1": Layout(4, 4, 20, has_offsets=True),
    "Q4_K": Layout(4, 20, 144, 256, has_offsets=True),
    "Q5_0": Layout(5, 2, 22),
    "Q5_1": Layout(5, 4, 24, has_offsets=True),
    "Q5_K": Layout(5, 20, 176, 256, has_offsets=True),
    "Q6_K": Layout(6, 18, 210, 256, 16),
    "IQ4_NL": Layout(4, 2, 18, has_table=True),
    "IQ4_XS": Layout(4, 10, 136, 256, has_table=True),
    "MXFP4": Layout(4, 1, 17, has_table=True),
    # A float16 scale, a byte for the code that means 0, and then each 32 codes as in Q4_0.
    "uint4_32": Layout(4, 3, 19, has_offsets=True),
    "uint4_128": Layout(4, 3, 67, 128, has_offsets=True),
}
NUMBERS = {format: number for number, format in enumerate(LAYOUTS)}
FROM_FLOATS = (
    "float32",
    "bfloat16",
    "float16",
    "int8",
    "int6",
    "int4",
    "int1",
)  # the others take only blocks
_KINDS = {"int8": "Q8_0", "int4": "Q4_0", "int1": "Q1_0"}
# Each kind of stored block, with the format that holds it unchanged.
BLOCK_FORMATS = {_KINDS.get(format, format): format for format, own in LAYOUTS.items() if own.block_bytes}
