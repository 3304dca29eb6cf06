// The one kernel source. Each file in cpu/isa includes it after its thin layer, inside its own namespace.
#include "cpu/kernels/vector_math.h"

#include "cpu/kernels/codes.h"
#include "cpu/kernels/compact.h"

#include PREDICTOR_DOTS

#include "cpu/kernels/activations.h"

#include "cpu/kernels/linear_tile.h"

#include "cpu/kernels/attention_chunk.h"
#include "cpu/kernels/pack_gguf.h"

#include "cpu/kernels/attention.h"
#include "cpu/kernels/linear.h"
#include "cpu/kernels/pack.h"
#include "cpu/kernels/read_memory.h"
#include "cpu/kernels/sample.h"
