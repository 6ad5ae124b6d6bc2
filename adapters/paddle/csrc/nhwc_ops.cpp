// The ops that carry NHWC images between the CPU's convolutions: pooling, resizing and moving channels.
//
// Paddle's own will not do, because its plain NHWC kernels walk one channel at a time.
#include <cfloat>
#include <cstring>

#include "pass_ops.h"

namespace lightop::pass_ops {
namespace {

struct Image : Floats {
  explicit Image(const paddle::Tensor& given) : Floats(given) {
    require(shape.size() == 4, "an image must have 4 axes");
    samples = shape[0], height = shape[1], width = shape[2], channels = shape[3];
  }
  Image(int64_t samples, int64_t height, int64_t width, int64_t channels)
      : Image(Floats(Ints{samples, height, width, channels}).tensor) {}

  float* pixel(int64_t sample, int64_t row, int64_t column) const {
    return data + ((sample * height + row) * width + column) * channels;
  }

  int64_t samples, height, width, channels;
};

// Calls body(sample, row) for each row of `image`.
template <class Body>
void for_each_row(const Image& image, int64_t elements_moved, Body body) {
  if (!image.data) return;
#pragma omp parallel for schedule(static) if (elements_moved >= kElementsWorthThreads)
  for (int64_t row = 0; row < image.samples * image.height; ++row) body(row / image.height, row % image.height);
}

void copy_runs(const float* from, int64_t from_step, float* to, int64_t to_step, int64_t runs, int64_t length) {
  constexpr int64_t kLengthWorthACall = 8;
  if (length >= kLengthWorthACall) {
    for (int64_t run = 0; run < runs; ++run) std::copy_n(from + run * from_step, length, to + run * to_step);
    return;
  }
  for (int64_t i = 0; i < length; ++i) {
    for (int64_t run = 0; run < runs; ++run) to[run * to_step + i] = from[run * from_step + i];
  }
}

// The pixels that each result of a pool covers along one axis.
struct PoolAxis {
  // With `adaptive`, `kernel` is the number of results.
  PoolAxis(int64_t size, int64_t kernel, int64_t stride, int64_t pad_before, int64_t pad_after, bool adaptive,
           bool same, bool ceil_mode) {
    require(kernel > 0 && stride > 0 && size > 0, "a pool's image, window and stride must not be empty");
    if (adaptive) {
      for (int64_t i = 0; i < kernel; ++i)
        spans.emplace_back(i * size / kernel, ((i + 1) * size + kernel - 1) / kernel);
      return;
    }
    if (same) {
      const int64_t padding = std::max<int64_t>((size - 1) / stride * stride + kernel - size, 0);
      pad_before = padding / 2, pad_after = padding - pad_before;
    }
    // As in Paddle, the division rounds towards zero, so a window may be a little larger than the image.
    const int64_t count = (size + pad_before + pad_after - kernel + (ceil_mode ? stride - 1 : 0)) / stride + 1;
    require(count > 0, "the image is smaller than a pool's window");
    for (int64_t i = 0; i < count; ++i) {
      const int64_t first = i * stride - pad_before;
      spans.emplace_back(std::clamp<int64_t>(first, 0, size), std::clamp<int64_t>(first + kernel, 0, size));
    }
  }

  std::vector<std::pair<int64_t, int64_t>> spans;
};

void pool(Kernel* kernel) {
  const Image x(kernel->InputAt(0));
  const auto &size = kernel->AttrAt<std::vector<int>>(0), &strides = kernel->AttrAt<std::vector<int>>(1);
  const auto& pads = kernel->AttrAt<std::vector<int>>(2);
  const bool is_max = kernel->AttrAt<bool>(3), adaptive = kernel->AttrAt<bool>(4), same = kernel->AttrAt<bool>(5);
  const bool ceil_mode = kernel->AttrAt<bool>(6), counts_padding = kernel->AttrAt<bool>(7);
  const PoolAxis rows(x.height, size.at(0), strides.at(0), pads.at(0), pads.at(1), adaptive, same, ceil_mode);
  const PoolAxis columns(x.width, size.at(1), strides.at(1), pads.at(2), pads.at(3), adaptive, same, ceil_mode);
  const Image y(x.samples, rows.spans.size(), columns.spans.size(), x.channels);
  const int64_t channels = x.channels;
  for_each_row(y, x.tensor.numel(), [&](int64_t sample, int64_t row) {
    const auto [top, bottom] = rows.spans[row];
    for (int64_t column = 0; column < y.width; ++column) {
      const auto [left, right] = columns.spans[column];
      float* out = y.pixel(sample, row, column);
      std::fill_n(out, channels, is_max ? -FLT_MAX : 0.0f);
      for (int64_t i = top; i < bottom; ++i) {
        for (int64_t j = left; j < right; ++j) {
          const float* in = x.pixel(sample, i, j);
          if (is_max) {
#pragma omp simd
            for (int64_t c = 0; c < channels; ++c) out[c] = out[c] > in[c] ? out[c] : in[c];
          } else {
#pragma omp simd
            for (int64_t c = 0; c < channels; ++c) out[c] += in[c];
          }
        }
      }
      if (is_max) continue;
      const float count = counts_padding ? int64_t{size[0]} * size[1] : (bottom - top) * (right - left);
#pragma omp simd
      for (int64_t c = 0; c < channels; ++c) out[c] /= count;
    }
  });
  kernel->ValidateAndAssignOutputs({y.tensor});
}

// Turns each pixel, whose channels are ordered [down, across, channel], into a patch of down by across pixels.
void spread(Kernel* kernel) {
  const Image x(kernel->InputAt(0));
  const int64_t down = kernel->AttrAt<int>(0), across = kernel->AttrAt<int>(1);
  require(down > 0 && across > 0 && x.channels % (down * across) == 0, "a patch's size must divide the channels");
  const Image y(x.samples, x.height * down, x.width * across, x.channels / (down * across));
  for_each_row(y, y.tensor.numel(), [&](int64_t sample, int64_t row) {
    const int64_t run = x.channels / down;
    copy_runs(x.pixel(sample, row / down, 0) + row % down * run, x.channels, y.pixel(sample, row, 0), run, x.width,
              run);
  });
  kernel->ValidateAndAssignOutputs({y.tensor});
}

// Channel c of the result is channel `channels[c]` of input `inputs[c]`: any mix of concat, split and shuffle.
void gather(Kernel* kernel) {
  std::vector<Image> images;
  for (size_t i = 0; i < kernel->InputRangeAt(0).second; ++i) {
    const Image& image = images.emplace_back(kernel->InputAt(i));
    require(image.samples == images[0].samples && image.height == images[0].height && image.width == images[0].width,
            "the images of a concat must have one batch size, height and width");
  }
  const auto &inputs = kernel->AttrAt<std::vector<int>>(0), &channels = kernel->AttrAt<std::vector<int>>(1);
  struct Run {
    const Image* image;
    int64_t from, to, length;
  };
  std::vector<Run> runs;
  for (size_t c = 0; c < inputs.size(); ++c) {
    const Image* image = &images.at(inputs[c]);
    require(channels.at(c) >= 0 && channels[c] < image->channels, "an image has fewer channels than the model says");
    const bool continues = c > 0 && inputs[c] == inputs[c - 1] && channels[c] == channels[c - 1] + 1;
    if (!continues) runs.push_back({image, channels[c], static_cast<int64_t>(c), 0});
    ++runs.back().length;
  }
  const Image y(images.at(0).samples, images[0].height, images[0].width, inputs.size());
  for_each_row(y, y.tensor.numel(), [&](int64_t sample, int64_t row) {
    for (const Run& run : runs) {
      copy_runs(run.image->pixel(sample, row, 0) + run.from, run.image->channels, y.pixel(sample, row, 0) + run.to,
                y.channels, y.width, run.length);
    }
  });
  kernel->ValidateAndAssignOutputs({y.tensor});
}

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

void resize(Kernel* kernel) {
  const Image x(kernel->InputAt(0));
  const auto size_tensor = kernel->OptionalInputAt(1);
  const auto [list_start, list_end] = kernel->InputRangeAt(2);
  const auto size_list = kernel->OptionalInputsBetween(list_start, list_end);
  auto scale_tensor = kernel->OptionalInputAt(list_end);
  if (scale_tensor) scale_tensor = in_plain_layout(*scale_tensor);
  const auto& size = kernel->AttrAt<std::vector<int>>(0);
  std::vector<double> scale;
  for (const int64_t bits : kernel->AttrAt<std::vector<int64_t>>(1))
    std::memcpy(&scale.emplace_back(), &bits, sizeof bits);
  const bool nearest = kernel->AttrAt<bool>(2), align_corners = kernel->AttrAt<bool>(3);
  const auto& format = kernel->AttrAt<std::string>(5);
  const bool has_whole_factors = !size_tensor && !size_list && !scale_tensor && scale.size() == 2 &&
                                 is_power_of_two(scale[0]) && is_power_of_two(scale[1]);
  if (nearest && !align_corners && has_whole_factors && format == "NHWC") {
    return kernel->ValidateAndAssignOutputs({repeat_pixels(x, scale[0], scale[1])});
  }
  const auto plain_kernel = nearest ? paddle::experimental::nearest_interp : paddle::experimental::bilinear_interp;
  kernel->ValidateAndAssignOutputs(
      {plain_kernel(x.tensor, size_tensor, size_list, scale_tensor, format, -1, size.at(0), size.at(1), scale,
                    nearest ? "nearest" : "bilinear", align_corners, kernel->AttrAt<int>(4), paddle::none)});
}

const bool registered_nhwc_ops = [] {
  register_op("nhwc_pool", {"x"},
              {"size: std::vector<int>", "strides: std::vector<int>", "pads: std::vector<int>", "is_max: bool",
               "adaptive: bool", "same: bool", "ceil_mode: bool", "counts_padding: bool"},
              pool);
  register_op("nhwc_spread", {"x"}, {"down: int", "across: int"}, spread);
  register_op("nhwc_gather", {paddle::Vec("images")}, {"inputs: std::vector<int>", "channels: std::vector<int>"},
              gather);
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
