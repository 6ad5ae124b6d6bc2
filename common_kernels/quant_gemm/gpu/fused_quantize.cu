// A row norm or a gated activation, and the per-token quantisation of its result, in one launch.
//
// A block takes a row, as in quantize.cu. It reads the row once, in chunks, and keeps what it makes of it in shared
// memory until the largest magnitude is known, so the float result never travels. A thread holds only a chunk at a
// time, so that several blocks share a multiprocessor and one's loads cover another's reductions. Float dtypes and
// options are uniform branches.
#include "elementwise/gpu/activated.cuh"
#include "elementwise/problem.h"
#include "generated/glu_quantize_args.h"
#include "generated/norm_quantize_args.h"
#include "quant_gemm/gpu/quantized_rows.cuh"

namespace lightop::quant_gemm::gpu {
namespace {

constexpr int kSize = 8;
constexpr int kBlocks = kIsHip ? 2 : 4;  // on a multiprocessor, with registers enough that nothing spills
using Values = Chunk<kSize>;

// Where each block keeps its row: in shared memory, or in the workspace if that would leave no room for a second block.
// A chunk has the same place in any dtype, so a thread may replace its own with one of another.
struct KeptRows {
  KeptRows(const QuantizedRows& results, int element_bytes, Launch& launch)
      : grid(row_grid(results.rows, results.width)), element_bytes(element_bytes) {
    const DeviceInfo& device = device_of(launch);
    positions = round_up(results.width, kRunLength);
    is_shared = positions <= device.shared_bytes_for(2) / element_bytes;
    if (is_shared) {
      grid.shared_bytes = positions * element_bytes;
    } else {
      grid.blocks.x = std::min<int64_t>(results.rows, kBlocks * device.multiprocessors);
      workspace = launch.take<char>(grid.blocks.x, positions, element_bytes);
    }
  }

  // Calls body(position, the elements that exist) for each of this thread's chunks, up to the end of the last run.
  template <class Body>
  LIGHTOP_DEVICE void for_each_chunk(int64_t width, Body body) const {
#pragma unroll 1
    for (int64_t first = threadIdx.x * kSize; first < positions; first += blockDim.x * kSize) {
      body(first, elements_within<kSize>(first, width));
    }
  }

  LIGHTOP_DEVICE void keep(int64_t first, const RawChunk<kSize>& raw, Dtype dtype) const {
    store_whole(address(first), dtype, raw);
  }
  LIGHTOP_DEVICE Values at(int64_t first, Dtype dtype) const {
    return unpack(load_whole<kSize>(address(first), dtype), dtype);
  }

  // The whole block calls it, once it has kept the row.
  template <class Codes>
  LIGHTOP_DEVICE void quantize(const QuantizedRows& results, int64_t row, Dtype dtype) const {
    __syncthreads();
    results.store<Codes>(row, [&](int64_t first) {
      FloatRun run;
      unrolled<kRunLength / kSize>([&](int part) {
        const Values values = at(first + part * kSize, dtype);
        unrolled<kSize>([&](int i) { run[part * kSize + i] = values[i]; });
      });
      return run;
    });
    __syncthreads();  // before the next row takes its place
  }

  LIGHTOP_DEVICE char* address(int64_t first) const {
    char* const row = is_shared ? ptx::dynamic_shared_memory() : workspace + blockIdx.x * positions * element_bytes;
    return row + first * element_bytes;
  }

  Grid grid;
  int element_bytes;
  int64_t positions;
  bool is_shared;
  char* workspace = nullptr;
};

// It asks for the thread's next chunk as well. Elements that do not exist are zeros.
LIGHTOP_DEVICE RawChunk<kSize> fetch(const Matrix& matrix, int64_t row, int64_t first, int64_t width) {
  const int64_t next = first + blockDim.x * kSize;
  if (next < width) ptx::prefetch(matrix.address(row, next));
  return load_some<kSize>(matrix.address(row, first), matrix.dtype, elements_within<kSize>(first, width));
}

LIGHTOP_DEVICE Values chunk_of(const Vector& parameter, int64_t first, ElementSet elements) {
  return unpack(parameter.load<kSize>(first, elements), parameter.dtype);
}

LIGHTOP_DEVICE void accumulate(const Values& z, float& sum, float& squares) {
  float own_sum = 0, own_squares = 0;
  unrolled<kSize>([&](int i) { own_sum += z[i], own_squares += z[i] * z[i]; });
  sum += own_sum, squares += own_squares;
}

struct Norm {
  Matrix x, residual, sum;
  Vector weight, bias;
  float eps, weight_offset, inverse_width;
  bool centered;
  Dtype z_dtype, y_dtype;  // of what is normalised, and of the result before it is quantised
};

template <class Codes>
__global__ void __launch_bounds__(kMaxReducedThreads, kBlocks)
    normalise_and_quantize(const __grid_constant__ Norm p, const __grid_constant__ KeptRows kept,
                           const __grid_constant__ QuantizedRows results) {
  const int64_t width = results.width;
  for_each_block_task(results.rows, [&](int64_t row) {
    Moments<float> moments{};
    kept.for_each_chunk(width, [&](int64_t first, ElementSet elements) {
      RawChunk<kSize> z = fetch(p.x, row, first, width);
      if (p.residual) {
        Values total = unpack(fetch(p.residual, row, first, width), p.z_dtype);
        add(total, unpack(z, p.x.dtype));
        z = pack(total, p.z_dtype);
        store_some(p.sum.address(row, first), p.z_dtype, elements, z);
      }
      kept.keep(first, z, p.z_dtype);
      accumulate(unpack(z, p.z_dtype), moments.sum, moments.squares);
    });
    sum_over_block(moments.sum, moments.squares);

    // A layer norm measures again about that mean, so that nothing cancels.
    if (p.centered) {
      moments = {moments.sum * p.inverse_width};
      kept.for_each_chunk(width, [&](int64_t first, ElementSet elements) {
        Values z = kept.at(first, p.z_dtype);
        add(z, filled<kSize>(-moments.pivot));
        keep_only(elements, z);
        accumulate(z, moments.sum, moments.squares);
      });
      sum_over_block(moments.sum, moments.squares);
    } else {
      moments.sum = 0;
    }
    const float rstd = rsqrtf(moments.variance(p.inverse_width) + p.eps), shift = -moments.sum * p.inverse_width * rstd;

    kept.for_each_chunk(width, [&](int64_t first, ElementSet elements) {
      Values y = kept.at(first, p.z_dtype);
      unrolled<kSize>([&](int i) { y[i] = (y[i] - moments.pivot) * rstd + shift; });
      if (p.weight) {
        Values weight = chunk_of(p.weight, first, elements);
        add(weight, filled<kSize>(p.weight_offset));
        multiply(y, weight);
      }
      if (p.bias) add(y, chunk_of(p.bias, first, elements));
      keep_only(elements, y);
      kept.keep(first, pack(y, p.y_dtype), p.y_dtype);
    });
    kept.quantize<Codes>(results, row, p.y_dtype);
  });
}

struct Glu {
  Matrix gate, up;
  Vector gate_bias, up_bias;
  MlpAct act;
  float act_param;
  Dtype y_dtype;
};

template <class Codes>
__global__ void __launch_bounds__(kMostRowThreads, kBlocks* kMaxReducedThreads / kMostRowThreads)
    activate_and_quantize(const __grid_constant__ Glu p, const __grid_constant__ KeptRows kept,
                          const __grid_constant__ QuantizedRows results) {
  const int64_t width = results.width;
  for_each_block_task(results.rows, [&](int64_t row) {
    kept.for_each_chunk(width, [&](int64_t first, ElementSet elements) {
      const RawChunk<kSize> gate = fetch(p.gate, row, first, width), up = fetch(p.up, row, first, width);
      auto operand = [&](const RawChunk<kSize>& raw, Dtype dtype, const Vector& bias) {
        Values values = unpack(raw, dtype);
        if (bias) add(values, chunk_of(bias, first, elements));
        return values;
      };
      Values y = operand(gate, p.gate.dtype, p.gate_bias);
      y = elementwise::gpu::activated(EveryMlpAct{}, p.act, y, p.act_param).value;
      multiply(y, operand(up, p.up.dtype, p.up_bias));
      keep_only(elements, y);
      kept.keep(first, pack(y, p.y_dtype), p.y_dtype);
    });
    kept.quantize<Codes>(results, row, p.y_dtype);
  });
}

}  // namespace

void norm_quantize(const NormQuantizeArgs& args, Launch& launch) {
  if (args.quantized.elements() == 0) return fill_zero(args.scale, launch);
  const QuantizedRows results(args);
  const AsMatrix x(args.x, launch), residual(args.residual, launch);
  const Norm norm{x.matrix(),
                  residual.matrix(),
                  dense_matrix(args.sum),
                  Vector(args.weight),
                  Vector(args.bias),
                  args.eps,
                  args.weight_offset,
                  1.f / results.width,
                  args.centered,
                  (args.residual ? args.residual : args.x).dtype(),
                  args.float_dtype ? args.float_dtype : args.x.dtype()};
  const KeptRows kept(results, std::max(float_bytes(norm.z_dtype), float_bytes(norm.y_dtype)), launch);
  if (launch.sizing()) return;
  x.prepare(launch), residual.prepare(launch);
  results.with_codes(
      [&](auto codes) { enqueue<normalise_and_quantize<decltype(codes)>>(kept.grid, launch, norm, kept, results); });
}

void glu_quantize(const GluQuantizeArgs& args, Launch& launch) {
  if (args.quantized.elements() == 0) return fill_zero(args.scale, launch);
  const QuantizedRows results(args);
  const elementwise::Operands inputs(args, args.x, args.gate, args.up), biases(args, args.bias);
  const AsMatrix gate(inputs.first.tensor(), launch), up(inputs.second.tensor(), launch);
  const Glu glu{gate.matrix(),
                up.matrix(),
                Vector(biases.first.tensor()),
                Vector(biases.second.tensor()),
                args.act,
                args.act_param,
                args.float_dtype ? args.float_dtype : gate.matrix().dtype};
  const KeptRows kept(results, float_bytes(glu.y_dtype), launch);
  if (launch.sizing()) return;
  gate.prepare(launch), up.prepare(launch);
  // A row that has a multiprocessor to itself needs all its threads to hide the activation's latency.
  Grid grid = kept.grid;
  if (results.rows <= device_of(launch).multiprocessors) {
    grid.threads.x = std::min<int64_t>(round_up(ceil_div(results.width, kSize), kWarpSize), kMostRowThreads);
  }
  results.with_codes(
      [&](auto codes) { enqueue<activate_and_quantize<decltype(codes)>>(grid, launch, glu, kept, results); });
}

}  // namespace lightop::quant_gemm::gpu
