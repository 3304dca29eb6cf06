// The matrix products alone, for an instruction set that takes its other kernels from a plainer one.
#include "cpu/kernels/vector_math.h"

#include "common/stored_blocks.h"
#include "cpu/kernels/codes.h"
#include "cpu/kernels/compact.h"
#include "cpu/kernels/prefetcher.h"
#include "cpu/kernels/sign_codes.h"

#include PREDICTOR_DOTS

#include "cpu/kernels/activations.h"
#include "cpu/kernels/scales.h"

#include "cpu/kernels/linear_tile.h"

#include "cpu/kernels/linear.h"
#include "cpu/kernels/sign_product.h"
