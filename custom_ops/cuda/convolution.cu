// A state is [taps - 1][channels], the newest input first.
#include "cuda/numbers.h"
#include "cuda/recurrent.h"

namespace predictor::cuda {
namespace {

constexpr int kWarps = 8, kOwnChannels = 4, kBlockChannels = kOwnChannels * kLanes;
constexpr int kTapsAtOnce = 4;

struct Pass {
  ConvolutionJob job;
  float* overflow;  // each block's copies of its frames, if shared memory is too small for them
  size_t copy_size;
};

// Grid: [runs x tiles of channels]. A warp takes a step, and a lane every 32nd channel of the tile.
__global__ void __launch_bounds__(kWarps* kLanes) ConvolutionKernel(Pass pass) {
  LetNextKernelStart();
  const ConvolutionJob& job = pass.job;
  const auto [weights, taps, channels, has_silu] = job.layer;
  const int tiles = CeilDiv(channels, kBlockChannels), lane = threadIdx.x % kLanes,
            warp = threadIdx.x / kLanes;
  const int first = blockIdx.x % tiles * kBlockChannels + lane;
  const ConvolutionRun run = job.plan.runs[blockIdx.x / tiles];
  auto load = [&, count = channels - first](float* to, const float* from) {
#pragma unroll
    for (int i = 0; i < kOwnChannels; ++i) to[i] = from && i * kLanes < count ? from[i * kLanes] : 0;
  };
  auto store = [&, count = channels - first](float* to, const float* from) {
#pragma unroll
    for (int i = 0; i < kOwnChannels; ++i)
      if (i * kLanes < count) to[i * kLanes] = from[i];
  };

  // [frame of the run][age][kBlockChannels]
  float* copies = lane + (pass.overflow ? pass.overflow + blockIdx.x * pass.copy_size
                                        : reinterpret_cast<float*>(DynamicShared()));
  if (pass.overflow) AwaitEarlierKernels();
  for (int at = warp; at < run.frames * (taps - 1); at += kWarps) {
    const float* frame = job.recurrence.Frame(job.plan.frames[run.first_frame + at / (taps - 1)]);
    float input[kOwnChannels];
    load(input, frame + at % (taps - 1) * channels + first);
    store(copies + at * kBlockChannels, input);
  }
  __syncthreads();  // the frames are copied

  auto logged = [&](int entry) { return job.recurrence.log + entry * job.recurrence.entry_size + first; };
  auto in_row = [&, width = channels](int row) { return static_cast<size_t>(row) * width + first; };
  auto find = [&, ages = taps - 1](const Source& source) -> const float* {
    if (source.kind == Source::kRow) return job.x + in_row(source.index);
    if (source.kind == Source::kEntry) return logged(source.index);
    return source.kind == Source::kZeros ? nullptr
                                         : copies + (source.index * ages + source.age) * kBlockChannels;
  };
  AwaitEarlierKernels();  // x is written
  for (int at = run.first_step + warp; at < run.first_step + run.steps; at += kWarps) {
    const ConvolutionStep step = job.plan.convolution_steps[at];
    const Source* sources = job.plan.sources + static_cast<size_t>(at) * job.plan.taps;
    float sums[kOwnChannels] = {};
    for (int newest = 0; newest < taps; newest += kTapsAtOnce) {
      // Every load is asked for before the first is used.
      float inputs[kTapsAtOnce][kOwnChannels], factors[kTapsAtOnce][kOwnChannels];
      Source own[kTapsAtOnce];
#pragma unroll
      for (int i = 0; i < kTapsAtOnce; ++i) own[i] = newest + i < taps ? sources[newest + i] : Source{};
#pragma unroll
      for (int i = 0; i < kTapsAtOnce; ++i) {
        const int tap = taps - 1 - newest - i;
        load(inputs[i], find(own[i]));
        load(factors[i], tap < 0 ? nullptr : weights + tap * channels + first);
      }
#pragma unroll
      for (int i = 0; i < kTapsAtOnce; ++i) {
#pragma unroll
        for (int j = 0; j < kOwnChannels; ++j) sums[j] = fmaf(inputs[i][j], factors[i][j], sums[j]);
        if (step.frame >= 0 && newest + i < taps - 1)
          store(job.recurrence.Frame(step.frame) + (newest + i) * channels + first, inputs[i]);
      }
      if (newest == 0 && step.row >= 0 && step.entry >= 0) store(logged(step.entry), inputs[0]);
    }
#pragma unroll
    for (int j = 0; j < kOwnChannels; ++j) sums[j] = has_silu ? TimesSigmoid(sums[j], sums[j]) : sums[j];
    if (step.row >= 0) store(job.out + in_row(step.row), sums);
  }
}

}  // namespace

void Convolve(const ConvolutionJob& job, Device& device) {
  const size_t blocks = static_cast<size_t>(job.plan.run_count) * CeilDiv(job.layer.channels, kBlockChannels);
  const size_t size = static_cast<size_t>(job.plan.most_frames) * (job.layer.taps - 1) * kBlockChannels;
  const bool fits = size * sizeof(float) <= kModestSharedBytes;
  const Pass pass{job, fits ? nullptr : device.Get<float>(Scratch::kRecurrent, blocks * size), size};
  device.Chain("a convolution", ConvolutionKernel, dim3(blocks), kWarps * kLanes, pass,
               fits ? size * sizeof(float) : 0);
}

}  // namespace predictor::cuda
