// Marks a function that both the host and a CUDA kernel call.
#pragma once

#ifdef __CUDACC__
#define PREDICTOR_ANYWHERE __host__ __device__
#else
#define PREDICTOR_ANYWHERE
#endif
