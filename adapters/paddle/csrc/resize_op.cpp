// Resizes images, in either layout. It does the common cases itself, and gives the rest to Paddle's plain kernels,
// which find each element's sources afresh.
#include <cstring>

#include "pass_ops.h"

namespace lightop::pass_ops {
namespace {

// Paddle finds the nearest pixel in floating point, which is certain to be exact only for these factors.
bool is_power_of_two(double factor) {
  int exponent;
  return factor >= 1 && std::frexp(factor, &exponent) == 0.5;
}

paddle::Tensor repeat_pixels(const Image& x, int64_t down, int64_t across) {
  const Image y(x.samples, x.height * down, x.width * across, x.channels);
  for_each_row(x, y.tensor.numel(), [&](int64_t sample, int64_t row) {
    float* first_row = y.pixel(sample, row * down, 0);
    for (int64_t i = 0; i < across; ++i) {
      copy_runs(x.pixel(sample, row, 0), x.channels, first_row + i * x.channels, across * x.channels, x.width,
                x.channels);
    }
    for (int64_t i = 1; i < down; ++i) std::copy_n(first_row, y.width * y.channels, y.pixel(sample, row * down + i, 0));
  });
  return y.tensor;
}

// One axis of a resize. `scale` is zero if the size was given.
struct ResizedAxis {
  bool repeats_pixels() const {
    return to % from == 0 && is_power_of_two(to / from) && (scale == 0 || scale == to / from);
  }
  // Paddle has rules of its own for the others.
  bool is_ordinary() const { return to > 1 && (to != from || scale == 0); }

  int64_t from, to;
  double scale;
};

// The two pixels between which one of the result lies.
struct Between {
  int64_t low, high;
  float share;  // of the high one
};

// In float32 and in Paddle's order, since on a wide image the rounding of a position shows in the result.
std::vector<Between> positions_along(const ResizedAxis& axis, bool align_corners, bool align_centres) {
  const float step = align_corners    ? static_cast<float>(axis.from - 1) / (axis.to - 1)
                     : axis.scale > 0 ? static_cast<float>(1 / axis.scale)
                                      : static_cast<float>(axis.from) / axis.to;
  std::vector<Between> positions;
  for (int64_t i = 0; i < axis.to; ++i) {
    const float at = align_centres ? std::max(step * (i + 0.5f) - 0.5f, 0.0f) : step * i;
    const int64_t low = std::min<int64_t>(at, axis.from - 1);
    positions.push_back({low, std::min(low + 1, axis.from - 1), at - low});
  }
  return positions;
}

void blend(const float* low, const float* high, float share, float* __restrict result, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) result[i] = low[i] * (1 - share) + high[i] * share;
}

// A row of x is stretched once, and serves all the rows of the result on both sides of it.
paddle::Tensor blend_pixels(const Image& x, const std::vector<Between>& rows, const std::vector<Between>& columns) {
  const Image y(x.samples, rows.size(), columns.size(), x.channels);
  const int64_t channels = x.channels, row_size = y.width * channels;
  for_each_share(y.samples * y.height, y.tensor.numel() >= kElementsWorthThreads, [&](int64_t first, int64_t end) {
    std::vector<float> stretched(2 * row_size);
    const float* sources[2] = {};
    auto stretch = [&](int64_t sample, int64_t row) {
      const float* source = x.pixel(sample, row, 0);
      float* const target = stretched.data() + row % 2 * row_size;
      if (std::exchange(sources[row % 2], source) == source) return target;
      for (int64_t i = 0; i < y.width; ++i) {
        const auto [low, high, share] = columns[i];
        if (channels == 1) {
          target[i] = source[low] * (1 - share) + source[high] * share;
        } else {
          blend(source + low * channels, source + high * channels, share, target + i * channels, channels);
        }
      }
      return target;
    };
    for (int64_t line = first; line < end; ++line) {
      const int64_t sample = line / y.height;
      const auto [low, high, share] = rows[line % y.height];
      blend(stretch(sample, low), stretch(sample, high), share, y.data + line * row_size, row_size);
    }
  });
  return y.tensor;
}

// Paddle's arguments, of which any one can give the result's size.
struct ResizeCall {
  explicit ResizeCall(Kernel& kernel)
      : x(kernel.InputAt(0)),
        size_tensor(kernel.OptionalInputAt(1)),
        size_list(kernel.OptionalInputsBetween(kernel.InputRangeAt(2).first, kernel.InputRangeAt(2).second)),
        scale_tensor(kernel.OptionalInputAt(kernel.InputRangeAt(2).second)),
        size(kernel.AttrAt<std::vector<int>>(0)),
        nearest(kernel.AttrAt<bool>(2)),
        align_corners(kernel.AttrAt<bool>(3)),
        align_mode(kernel.AttrAt<int>(4)),
        format(kernel.AttrAt<std::string>(5)) {
    if (scale_tensor) scale_tensor = in_plain_layout(*scale_tensor);
    for (const int64_t bits : kernel.AttrAt<std::vector<int64_t>>(1))
      std::memcpy(&scale.emplace_back(), &bits, sizeof bits);
  }

  // Two extents, unless the arguments leave a doubt.
  Ints result_size(const Ints& from) const {
    if (scale_tensor || !!size_tensor + !!size_list + !scale.empty() > 1) return {};
    Ints to;
    for (size_t axis = 0; scale.size() == 2 && axis < 2; ++axis) {
      const double extent = std::floor(from[axis] * scale[axis]);
      if (extent < INT32_MAX && extent == std::floor(from[axis] * static_cast<float>(scale[axis])))
        to.push_back(extent);
    }
    if (!size_tensor && !size_list) return scale.empty() ? Ints(size.begin(), size.end()) : to;
    for (const paddle::Tensor& given : size_list ? *size_list : std::vector{*size_tensor}) {
      const Ints extents = integers_in(given);
      to.insert(to.end(), extents.begin(), extents.end());
    }
    return to;
  }

  // Undefined if the call is none of the common ones.
  paddle::Tensor own_result() const {
    const bool is_nhwc = format == "NHWC";
    const Ints from{x.shape[is_nhwc ? 1 : 2], x.shape[is_nhwc ? 2 : 3]}, to = result_size(from);
    if (!x.data || to.size() != 2) return {};
    const ResizedAxis down{from[0], to[0], scale.empty() ? 0 : scale[0]};
    const ResizedAxis across{from[1], to[1], scale.empty() ? 0 : scale[1]};
    const bool is_common = nearest ? !align_corners && down.repeats_pixels() && across.repeats_pixels()
                                   : down.is_ordinary() && across.is_ordinary() && to != from;
    if (!is_common) return {};
    // Each plane of an NCHW image is an image of one channel.
    const Image pixels(is_nhwc ? x.tensor : reshaped(x.tensor, {x.shape[0] * x.shape[1], from[0], from[1], 1}));
    const bool align_centres = align_mode == 0 && !align_corners;
    const paddle::Tensor y = nearest ? repeat_pixels(pixels, to[0] / from[0], to[1] / from[1])
                                     : blend_pixels(pixels, positions_along(down, align_corners, align_centres),
                                                    positions_along(across, align_corners, align_centres));
    return is_nhwc ? y : reshaped(y, {x.shape[0], x.shape[1], to[0], to[1]});
  }

  paddle::Tensor paddles_result() const {
    const auto plain_kernel = nearest ? paddle::experimental::nearest_interp : paddle::experimental::bilinear_interp;
    return plain_kernel(x.tensor, size_tensor, size_list, scale_tensor, format, -1, size.at(0), size.at(1), scale,
                        nearest ? "nearest" : "bilinear", align_corners, align_mode, paddle::none);
  }

  Image x;
  paddle::optional<paddle::Tensor> size_tensor;
  paddle::optional<std::vector<paddle::Tensor>> size_list;
  paddle::optional<paddle::Tensor> scale_tensor;
  std::vector<int> size;
  std::vector<double> scale;
  bool nearest, align_corners;
  int align_mode;
  std::string format;
};

void resize(Kernel* kernel) {
  const ResizeCall call(*kernel);
  const paddle::Tensor y = call.own_result();
  kernel->ValidateAndAssignOutputs({y.defined() ? y : call.paddles_result()});
}

const bool registered_resize = [] {
  // A custom op cannot have an attribute of doubles, so the scale is stored as their bits.
  register_op("nhwc_resize",
              {"x", paddle::Optional("size_tensor"), paddle::Optional(paddle::Vec("size_list")),
               paddle::Optional("scale_tensor")},
              {"size: std::vector<int>", "scale_bits: std::vector<int64_t>", "nearest: bool", "align_corners: bool",
               "align_mode: int", "format: std::string"},
              resize);
  return true;
}();

}  // namespace
}  // namespace lightop::pass_ops
