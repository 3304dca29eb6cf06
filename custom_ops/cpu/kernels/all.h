// The one kernel source. Each file in cpu/isa includes it after its thin layer, inside its own namespace.
#include "cpu/kernels/products.h"

#include "cpu/kernels/attention_chunk.h"
#include "cpu/kernels/pack_blocks.h"

#include "cpu/kernels/attention.h"
#include "cpu/kernels/embed.h"
#include "cpu/kernels/pack.h"
#include "cpu/kernels/read_memory.h"
#include "cpu/kernels/recurrent.h"
#include "cpu/kernels/rows.h"
#include "cpu/kernels/sample.h"
