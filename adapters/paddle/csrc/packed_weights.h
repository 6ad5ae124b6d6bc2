// Packs the weights of convolutions and linear layers, once for each scale that is folded into one.
#pragma once

#include "planned_call.h"

namespace lightop::passes {

constexpr int kPackVersion = 1;

// The first two axes of a weight. Any others of [in, out, ...] are a transposed convolution's patch, each of whose
// pixels gets pointwise filters of its own.
enum class WeightForm { kOutIn, kInOut };

class PackedWeights {
 public:
  explicit PackedWeights(Editor& editor) : editor_(editor) {}

  // There is a scale for each output channel.
  Value of(Value weight, WeightForm form, const std::vector<double>& scales) {
    Value& packed = packed_[{weight.impl(), form, scales}];
    if (packed) return packed;
    Ints shape = shape_of(weight);
    shape.resize(4, 1);
    const int64_t taps = shape[2] * shape[3];
    std::vector<float> values = editor_.read(weight);
    if (std::any_of(scales.begin(), scales.end(), [](double scale) { return scale != 1; })) {
      const int64_t run = form == WeightForm::kOutIn ? shape[1] * taps : taps;
      for (size_t i = 0; i < values.size(); ++i) values[i] *= scales[i / run % scales.size()];
    }
    const PlannedCall pack{
        "conv2d_pack",
        {{"lanes", editor_.on_cpu() ? kCpuLanes : kGpuLanes}, {"out_dtype", kPaddleDtypes.to_core(dtype_of(weight))}}};
    if (form == WeightForm::kOutIn) return packed = editor_.add_parameter(pack.evaluate(values, shape));
    if (taps > 1) values = with_pixels_before_outputs(values, shape[1], taps);
    const int64_t filters = taps * shape[1], strides[] = {1, filters, 1, 1};
    return packed = editor_.add_parameter(pack.evaluate(values, {filters, shape[0], 1, 1}, strides));
  }

 private:
  // Output channels that lie side by side. The CPU's number suits every instruction set.
  static constexpr int kCpuLanes = 16, kGpuLanes = 1;

  // [in, out, pixel] as [in, pixel, out].
  static std::vector<float> with_pixels_before_outputs(const std::vector<float>& values, int64_t outputs,
                                                       int64_t pixels) {
    std::vector<float> moved(values.size());
    for (size_t i = 0; i < values.size(); ++i) {
      moved[(i / (pixels * outputs) * pixels + i % pixels) * outputs + i / pixels % outputs] = values[i];
    }
    return moved;
  }

  Editor& editor_;
  std::map<std::tuple<const void*, WeightForm, std::vector<double>>, Value> packed_;
};

}  // namespace lightop::passes
