// A row norm or a gated activation, and the per-token quantisation of its result, on the CPU.
//
// Threads take bands of rows. The op's own code writes each row to the band's one row of scratch memory, and the
// quantiser reads it from cache. So the results have the bits of the two ops, and the float rows never reach memory.
#include "elementwise/cpu/activation.h"
#include "elementwise/problem.h"
#include "generated/glu_quantize_args.h"
#include "generated/norm_quantize_args.h"
#include "quant_gemm/cpu/kernels.h"
#include "row_norm/cpu/forward.h"

namespace lightop::quant_gemm::LIGHTOP_ISA {

using namespace lightop::LIGHTOP_ISA;

namespace {

// make(row, y) writes that row of y, which is rounded to `dtype` and then quantised.
template <class Args, class Make>
void quantize_each_row(const Args& args, Dtype dtype, Launch& launch, Make make) {
  constexpr int64_t kCacheLineFloats = 16;
  const int64_t width = args.quantized.width(), pitch = round_up(width, kCacheLineFloats);
  const RowBands bands(args.quantized.rows(), width);
  float* const scratch = launch.take<float>(bands.count(), pitch);
  if (launch.sizing()) return;
  launch.parallel_for(bands.count(), [&](int64_t band) {
    float* const values = scratch + band * pitch;
    const StridedRows any_row(reinterpret_cast<char*>(values), LIGHTOP_FLOAT32);
    for (int64_t row = bands.begin(band), end = bands.end(band); row < end; ++row) {
      make(row, any_row);
      round_to(dtype, values, width);
      store_quantized(any_row, row, args.quantized, args.scale);
    }
  });
}

class GluOperand {
 public:
  GluOperand(const View& values, const View& bias, Launch& launch)
      : values_(values.tensor()),
        has_bias_(bias.tensor()),
        bias_(bias.tensor(), has_bias_ ? values.tensor().width() : 0, 0, launch) {}

  elementwise::LIGHTOP_ISA::Biased at(const Tile& tile, ShortTileBuffer& buffer) const {
    return {read(values_, tile, buffer.values), has_bias_ ? bias_.at(tile) : nullptr};
  }

 private:
  StridedRows values_;
  bool has_bias_;
  FloatParameter bias_;
};

}  // namespace

void norm_quantize(const NormQuantizeArgs& args, Launch& launch) {
  if (args.x.rows() == 0) return;
  RowNormArgs norm;
  norm.x = args.x, norm.residual = args.residual, norm.weight = args.weight, norm.bias = args.bias, norm.sum = args.sum;
  norm.centered = args.centered, norm.eps = args.eps, norm.weight_offset = args.weight_offset;
  const auto writer = row_norm::LIGHTOP_ISA::row_writer(norm, launch);
  quantize_each_row(args, args.float_dtype ? args.float_dtype : args.x.dtype(), launch,
                    [&](int64_t row, const StridedRows& y) { writer->write(row, y); });
}

void glu_quantize(const GluQuantizeArgs& args, Launch& launch) {
  if (args.quantized.rows() == 0) return;
  const elementwise::Operands inputs(args, args.x, args.gate, args.up), biases(args, args.bias);
  const GluOperand gates(inputs.first, biases.first, launch), ups(inputs.second, biases.second, launch);
  const int64_t width = args.quantized.width();
  const Dtype dtype = args.float_dtype ? args.float_dtype : inputs.first.tensor().dtype();
  quantize_each_row(args, dtype, launch, [&](int64_t row, const StridedRows& y) {
    ShortTileBuffer buffers[2];
    for (int64_t column = 0; column < width; column += kShortTileWidth) {
      const Tile tile{row, column, std::min(kShortTileWidth, width - column)};
      elementwise::LIGHTOP_ISA::activate_run(args.act, args.act_param, tile.count, gates.at(tile, buffers[0]),
                                             ups.at(tile, buffers[1]), destination(y, tile, nullptr));
    }
  });
}

}  // namespace lightop::quant_gemm::LIGHTOP_ISA
