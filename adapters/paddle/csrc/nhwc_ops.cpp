// The ops that carry NHWC images between the CPU's convolutions: pooling, padding, and reducing or moving channels.
//
// Paddle's own will not do, because its plain NHWC kernels walk one channel at a time.
#include <cfloat>
#include <cstring>
#include <numeric>

#include "pass_ops.h"

namespace lightop::pass_ops {
namespace {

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

  // Leaves an axis as it is.
  explicit PoolAxis(int64_t size) : PoolAxis(size, 1, 1, 0, 0, false, false, false) {}

  int64_t first_length() const { return spans[0].second - spans[0].first; }

  std::vector<std::pair<int64_t, int64_t>> spans;
  int64_t divisor = 0;  // of a mean, if that is not the number of pixels
};

struct PoolWindow {
  const Image& x;
  const float* corner;
  int64_t height, width;
  float divisor;
};

// Takes the channels from `first` on, kCount values at a time, which stay in registers for the whole window. Returns
// the first channel that it leaves.
template <bool kIsMax, class Value, int kCount>
int64_t pool_channels(const PoolWindow& window, int64_t first, float* out) {
  constexpr int64_t kLanes = sizeof(Value) / sizeof(float);
  const int64_t channels = window.x.channels, row_size = window.x.width * channels;
  for (; first + kCount * kLanes <= channels; first += kCount * kLanes) {
    Value kept[kCount];
#pragma GCC unroll 8
    for (Value& each : kept) each = Value{} + (kIsMax ? -FLT_MAX : 0);
    for (int64_t i = 0; i < window.height; ++i) {
      const float* in = window.corner + i * row_size + first;
      for (int64_t j = 0; j < window.width; ++j, in += channels) {
#pragma GCC unroll 8
        for (int k = 0; k < kCount; ++k) {
          Value value;
          std::memcpy(&value, in + k * kLanes, sizeof value);
          kept[k] = !kIsMax ? kept[k] + value : kept[k] > value ? kept[k] : value;
        }
      }
    }
#pragma GCC unroll 8
    for (int k = 0; k < kCount; ++k) {
      const Value result = kIsMax ? kept[k] : kept[k] / window.divisor;
      std::memcpy(out + first + k * kLanes, &result, sizeof result);
    }
  }
  return first;
}

template <bool kIsMax>
void pool_pixel(const PoolWindow& window, float* out) {
  using Quad = float __attribute__((vector_size(16)));
  int64_t channel = pool_channels<kIsMax, Quad, 8>(window, 0, out);
  channel = pool_channels<kIsMax, Quad, 4>(window, channel, out);
  channel = pool_channels<kIsMax, Quad, 1>(window, channel, out);
  pool_channels<kIsMax, float, 1>(window, channel, out);
}

Image pooled(const Image& x, const PoolAxis& rows, const PoolAxis& columns, bool is_max) {
  const Image y(x.samples, rows.spans.size(), columns.spans.size(), x.channels);
  for_each_row(y, x.tensor.numel(), [&](int64_t sample, int64_t row) {
    const auto [top, bottom] = rows.spans[row];
    for (int64_t column = 0; column < y.width; ++column) {
      const auto [left, right] = columns.spans[column];
      const float divisor =
          (rows.divisor ? rows.divisor : bottom - top) * (columns.divisor ? columns.divisor : right - left);
      const PoolWindow window{x, x.pixel(sample, top, left), bottom - top, right - left, divisor};
      (is_max ? pool_pixel<true> : pool_pixel<false>)(window, y.pixel(sample, row, column));
    }
  });
  return y;
}

void pool(Kernel* kernel) {
  const Image x(kernel->InputAt(0));
  const auto &size = kernel->AttrAt<std::vector<int>>(0), &strides = kernel->AttrAt<std::vector<int>>(1);
  const auto& pads = kernel->AttrAt<std::vector<int>>(2);
  const bool is_max = kernel->AttrAt<bool>(3), adaptive = kernel->AttrAt<bool>(4), same = kernel->AttrAt<bool>(5);
  const bool ceil_mode = kernel->AttrAt<bool>(6), counts_padding = kernel->AttrAt<bool>(7);
  PoolAxis rows(x.height, size.at(0), strides.at(0), pads.at(0), pads.at(1), adaptive, same, ceil_mode);
  PoolAxis columns(x.width, size.at(1), strides.at(1), pads.at(2), pads.at(3), adaptive, same, ceil_mode);
  if (counts_padding) rows.divisor = size[0], columns.divisor = size[1];
  // A large window goes one axis at a time. That shares a global pool among the threads, and overlapping windows' work.
  constexpr int64_t kLargeWindow = 25;
  const bool is_large =
      (adaptive ? rows.first_length() * columns.first_length() : size[0] * int64_t{size[1]}) >= kLargeWindow;
  const Image y =
      is_large ? pooled(pooled(x, PoolAxis(x.height), columns, is_max), rows, PoolAxis(columns.spans.size()), is_max)
               : pooled(x, rows, columns, is_max);
  kernel->ValidateAndAssignOutputs({y.tensor});
}

// `operation` is the name of one of Paddle's: max, mean or sum.
void reduce_channels(Kernel* kernel) {
  const Image x(kernel->InputAt(0)), y(x.samples, x.height, x.width, 1);
  const auto& operation = kernel->AttrAt<std::string>(0);
  const bool is_max = operation == "max";
  const int64_t channels = x.channels;
  const float divisor = operation == "mean" ? channels : 1;
  for_each_row(y, x.tensor.numel(), [&](int64_t sample, int64_t row) {
    for (int64_t column = 0; column < x.width; ++column) {
      const float* in = x.pixel(sample, row, column);
      float sum = 0, largest = -INFINITY;
#pragma omp simd reduction(+ : sum) reduction(max : largest)
      for (int64_t c = 0; c < channels; ++c) sum += in[c], largest = largest > in[c] ? largest : in[c];
      if (std::isnan(sum) && std::any_of(in, in + channels, [](float value) { return std::isnan(value); }))
        largest = NAN;
      *y.pixel(sample, row, column) = is_max ? largest : sum / divisor;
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

// Which of `size` positions each one of a padded axis repeats, or -1 for the constant. `mode` is Paddle's.
Ints padded_axis(int64_t size, int64_t before, int64_t after, const std::string& mode) {
  require(mode == "constant" || size > (mode == "reflect" ? std::max(before, after) : 0),
          "the image is too small for its padding");
  Ints sources(before + size + after);
  std::iota(sources.begin(), sources.end(), -before);
  for (int64_t& at : sources) {
    if (at >= 0 && at < size) continue;
    at = mode == "reflect"     ? (at < 0 ? -at : 2 * (size - 1) - at)
         : mode == "replicate" ? (at < 0 ? 0 : size - 1)
         : mode == "circular"  ? (at % size + size) % size
                               : -1;
  }
  return sources;
}

void pad(Kernel* kernel) {
  const Image x(kernel->InputAt(0));
  const auto& pads = kernel->AttrAt<std::vector<int>>(0);
  const auto& mode = kernel->AttrAt<std::string>(1);
  const float value = kernel->AttrAt<float>(2);
  const Ints rows = padded_axis(x.height, pads.at(0), pads.at(1), mode);
  const Ints columns = padded_axis(x.width, pads.at(2), pads.at(3), mode);
  const Image y(x.samples, rows.size(), columns.size(), x.channels);
  for_each_row(y, y.tensor.numel(), [&](int64_t sample, int64_t row) {
    for (int64_t column = 0, pixels; column < y.width; column += pixels) {
      pixels = column == pads[2] ? std::max<int64_t>(x.width, 1) : 1;
      float* out = y.pixel(sample, row, column);
      if (rows[row] < 0 || columns[column] < 0) {
        std::fill_n(out, pixels * x.channels, value);
      } else {
        std::copy_n(x.pixel(sample, rows[row], columns[column]), pixels * x.channels, out);
      }
    }
  });
  kernel->ValidateAndAssignOutputs({y.tensor});
}

// The order that moves the axis `from` to `to`.
std::vector<int> moving_axis(int rank, int from, int to) {
  std::vector<int> order(rank);
  std::iota(order.begin(), order.end(), 0);
  order.erase(order.begin() + from);
  order.insert(order.begin() + to, from);
  return order;
}

// Paddle's reshape of a tensor whose channels are its axis 1, where both tensors are kept with that axis last. If the
// samples and the channels stay, as between an image and its tokens, no value moves.
void regroup(Kernel* kernel) {
  const Floats x(kernel->InputAt(0));
  const int rank = x.shape.size();
  const std::vector<int> channels_first = moving_axis(rank, rank - 1, 1);
  Ints seen;
  for (const int axis : channels_first) seen.push_back(x.shape[axis]);
  const Ints target = integers_in(kernel->InputAt(1));
  // This target stands for a flatten, which takes an empty image too. Paddle's reshape does not.
  Ints shape = target == Ints{0, 0, -1} && rank == 4
                   ? Ints{seen[0], seen[1], seen[2] * seen[3]}
                   : paddle::experimental::reshape(reshaped(x.tensor, seen), target).shape();
  const int new_rank = shape.size();
  if (shape.at(0) != seen[0] || shape.at(1) != seen[1]) {
    const Floats moved(paddle::experimental::transpose(x.tensor, channels_first));
    const Floats y(
        paddle::experimental::transpose(reshaped(moved.tensor, shape), moving_axis(new_rank, 1, new_rank - 1)));
    return kernel->ValidateAndAssignOutputs({y.tensor});
  }
  std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
  const Floats y(shape);  // no view, since Paddle would not know it for one and might write to it in place
  const int64_t count = y.tensor.numel();
  for_each_share(count, count >= kElementsWorthThreads,
                 [&](int64_t first, int64_t end) { std::copy(x.data + first, x.data + end, y.data + first); });
  kernel->ValidateAndAssignOutputs({y.tensor});
}

const bool registered_nhwc_ops = [] {
  register_op("nhwc_pool", {"x"},
              {"size: std::vector<int>", "strides: std::vector<int>", "pads: std::vector<int>", "is_max: bool",
               "adaptive: bool", "same: bool", "ceil_mode: bool", "counts_padding: bool"},
              pool);
  register_op("nhwc_reduce_channels", {"x"}, {"operation: std::string"}, reduce_channels);
  register_op("nhwc_pad", {"x"}, {"pads: std::vector<int>", "mode: std::string", "value: float"}, pad);
  register_op("nhwc_regroup", {"x", "shape"}, {}, regroup);
  register_op("nhwc_spread", {"x"}, {"down: int", "across: int"}, spread);
  register_op("nhwc_gather", {paddle::Vec("images")}, {"inputs: std::vector<int>", "channels: std::vector<int>"},
              gather);
  return true;
}();

}  // namespace
}  // namespace lightop::pass_ops
