// Runs a sequence of packed convolutions as one op, such as a pointwise one, a depthwise one and another pointwise one.
//
// On a large image those layers wait on memory. So they are cut into groups whose weights and a few rows of each image
// fit the second-level cache, and a group runs depth first: each thread takes rows of the group's result, and pulls a
// band of them at a time through all its layers. Each sum keeps its order, so the cuts do not change the result.
#include <unistd.h>

#include <array>
#include <deque>
#include <optional>

#include "core_call.h"

namespace lightop::pass_ops {
namespace {

// How a layer's windows step along one axis.
struct LayerAxis {
  int64_t first_read(int64_t result) const { return result * stride - pad_before; }
  int64_t extent_read(int64_t results) const { return (results - 1) * stride + span; }

  int64_t stride, span, pad_before, pad_after;
};

// Shapes are NHWC.
struct Layer {
  Layer(Floats packed, const int64_t* integers, const float* reals, size_t attributes)
      : packed(std::move(packed)), integers(integers), reals(reals), attributes(attributes) {}

  // All but x and the residual.
  void describe(CoreCall& call) const {
    for (size_t i = 0; i < attributes; ++i)
      call.frame.attr(i).integer = integers[i], call.frame.attr(i).real = reals[i];
    call.set_input("packed", packed.data, packed.shape);
    if (bias) call.set_input("bias", bias->data, bias->shape);
  }

  // Checks the layer too.
  void measure(const Ints& input, const Floats* residual) {
    CoreCall call(op());
    describe(call);
    call.set_input("x", nullptr, x = input);
    if (residual) call.set_input("residual", nullptr, residual->shape);
    y = call.result_shape();
    auto along = [&](int axis, const char* stride, const char* dilation, const char* before, const char* after) {
      LayerAxis window{call.attr(stride).integer, (packed.shape[axis] - 1) * call.attr(dilation).integer + 1,
                       call.attr(before).integer, call.attr(after).integer};
      if (!call.attr("same").integer) return window;
      const int64_t padding = std::max<int64_t>(window.extent_read(y[axis]) - x[axis], 0);
      return LayerAxis{window.stride, window.span, padding / 2, padding - padding / 2};
    };
    down = along(1, "stride_h", "dilation_h", "pad_top", "pad_bottom");
    across = along(2, "stride_w", "dilation_w", "pad_left", "pad_right");
    // With more weights the arithmetic hides the traffic. Winograd's tiles, and so its sums, would follow the bands.
    constexpr int64_t kMostWeights = 16 << 10;
    can_band = packed.tensor.numel() <= kMostWeights && !call.attr("winograd").integer &&
               std::max(down.pad_before, down.pad_after) < down.span && x[0] * x[1] * x_row() * y_row() > 0;
  }

  static const OpSpec& op() {
    static const OpSpec& conv = declared_op("conv2d_packed");
    return conv;
  }
  int64_t x_row() const { return x[2] * x[3]; }
  int64_t y_row() const { return y[2] * y[3]; }

  Floats packed;
  std::optional<Floats> bias;
  const int64_t* integers;
  const float* reals;
  size_t attributes;
  Ints x, y;
  LayerAxis down, across;
  bool can_band;
};

// Layers that run together, in bands of some rows of the last one's result. A single layer runs whole.
struct Group {
  const Layer *first, *last;
  int64_t band = 0;

  // In cache at once.
  int64_t floats_for(int64_t rows) const {
    int64_t floats = 0;
    for (const Layer* layer = last + 1; layer-- != first; rows = layer->down.extent_read(rows)) {
      floats += layer->packed.tensor.numel() + std::min(rows, layer->y[1]) * layer->y_row();
    }
    return floats + std::min(rows, first->x[1]) * first->x_row();
  }

  // In floats: each layer's call, and moving the rows that it reads again.
  int64_t cost_of_bands() const {
    constexpr int64_t kCall = 12 << 10;
    int64_t each = kCall;
    for (const Layer* layer = last; layer != first; --layer) {
      each += kCall + std::max<int64_t>(layer->down.extent_read(0), 0) * layer->x_row() / 2;
    }
    return each * last->y[0] * ((last->y[1] + band - 1) / band);
  }

  // Of the first layer's rows, the share that two threads would both make.
  double share_repeated(int64_t threads) const {
    int64_t rows = 0;
    for (const Layer* layer = last; layer != first; --layer) rows = std::max<int64_t>(layer->down.extent_read(rows), 0);
    return static_cast<double>(rows * (threads - 1)) / (first->y[0] * first->y[1]);
  }
};

// The groups that cost least, in floats that go through the slower caches.
std::vector<Group> cut_into_groups(const std::vector<Layer>& layers) {
  constexpr int64_t kBandStep = 2, kSmallCache = 512 << 10;
  constexpr double kMostRepeated = 0.1;
  static const int64_t cache = std::max<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), kSmallCache) / sizeof(float);
  const int64_t threads = omp_get_max_threads();
  struct Cut {
    int64_t cost;
    Group group;
  };
  std::vector<Cut> best{{0, {}}};  // for each number of layers
  for (const Layer& last : layers) {
    const int64_t rows = last.y[0] * last.y[1], floats = rows * last.y_row();
    const int64_t cost = floats > threads * cache / 2 ? floats : 0;
    Cut cut{best.back().cost + cost, {&last, &last}};
    const bool may_end_group = last.can_band && rows >= 2 * kBandStep * threads;
    for (const Layer* first = &last; may_end_group && first-- != layers.data() && first->can_band;) {
      Group group{first, &last};
      while (group.band < last.y[1] && group.floats_for(group.band + kBandStep) <= cache) group.band += kBandStep;
      if (group.band == 0 || group.share_repeated(threads) > kMostRepeated) break;
      const int64_t total = best[first - layers.data()].cost + cost + group.cost_of_bands();
      if (total < cut.cost) cut = {total, group};
    }
    best.push_back(cut);
  }
  std::vector<Group> groups;
  for (size_t count = layers.size(); count > 0; count = groups.back().first - layers.data()) {
    groups.push_back(best[count].group);
  }
  std::reverse(groups.begin(), groups.end());
  return groups;
}

// One thread's way through a group.
class Bands {
 public:
  Bands(const Group& group, const Floats& x, const Floats* residual, const Floats& y)
      : group_(group),
        x_(x),
        residual_(residual),
        y_(y),
        memory_(Ints{group.floats_for(group.band) + kAlignment * (group.last - group.first)}) {
    float* free = memory_.data;
    int64_t rows = group.band;
    for (const Layer* layer = group.last + 1; layer-- != group.first; rows = layer->down.extent_read(rows)) {
      Stage& stage = stages_.emplace_front(*layer);
      if (layer == group.last) continue;
      stage.rows = free;
      free += (std::min(rows, layer->y[1]) * layer->y_row() + kAlignment - 1) / kAlignment * kAlignment;
    }
  }

  // Rows are counted through all the samples.
  void run(int64_t first, int64_t end) {
    const int64_t height = group_.last->y[1], row_size = group_.last->y_row();
    for (int64_t line = first, count; line < end; line += count) {
      const int64_t row = line % height;
      count = std::min({group_.band, end - line, height - row});
      if (row == 0) {
        for (Stage& stage : stages_) stage.first = stage.end = 0;
      }
      if (residual_) {
        const Ints& shape = group_.last->y;
        stages_.back().call.set_input("residual", residual_->data + line * row_size, {1, count, shape[2], shape[3]});
      }
      compute(stages_.size() - 1, line / height, row, row + count, y_.data + line * row_size);
    }
  }

 private:
  static constexpr int64_t kAlignment = 16;
  using BandShape = std::array<int64_t, 3>;  // the rows of padding above, of the image, and of padding below

  struct Stage {
    explicit Stage(const Layer& layer)
        : layer(layer), call(Layer::op()), pad_top(call.attr("pad_top")), pad_bottom(call.attr("pad_bottom")) {
      layer.describe(call);
      call.attr("same").integer = false;
      call.attr("pad_left").integer = layer.across.pad_before;
      call.attr("pad_right").integer = layer.across.pad_after;
    }

    const Layer& layer;
    CoreCall call;
    lightop_attr &pad_top, &pad_bottom;
    float* rows = nullptr;  // those of its result from `first` to `end`
    int64_t first = 0, end = 0;
    BandShape shape{};  // that the call was last sized for
  };

  // Keeps the rows that the last band made, and this one reads too.
  const float* rows_of(size_t index, int64_t sample, int64_t first, int64_t end) {
    Stage& stage = stages_[index];
    const int64_t row_size = stage.layer.y_row(), kept = std::max<int64_t>(stage.end - first, 0);
    if (kept > 0)
      std::memmove(stage.rows, stage.rows + (first - stage.first) * row_size, kept * row_size * sizeof(float));
    if (first + kept < end) compute(index, sample, first + kept, end, stage.rows + kept * row_size);
    stage.first = first, stage.end = end;
    return stage.rows;
  }

  void compute(size_t index, int64_t sample, int64_t first, int64_t end, float* target) {
    Stage& stage = stages_[index];
    const Layer& layer = stage.layer;
    const int64_t top = layer.down.first_read(first), bottom = top + layer.down.extent_read(end - first);
    const int64_t from = std::max<int64_t>(top, 0), to = std::min(bottom, layer.x[1]);
    const float* x =
        index > 0 ? rows_of(index - 1, sample, from, to) : x_.data + (sample * layer.x[1] + from) * layer.x_row();
    stage.pad_top.integer = from - top, stage.pad_bottom.integer = bottom - to;
    stage.call.set_input("x", x, {1, to - from, layer.x[2], layer.x[3]});
    Frame& frame = stage.call.frame;
    lightop_context context = make_context(LIGHTOP_CPU, 0);
    // All bands but those at the image's ends have one shape.
    const BandShape shape{from - top, to - from, bottom - to};
    if (shape != std::exchange(stage.shape, shape)) {
      frame.infer();
      workspace_.resize(std::max(workspace_.size(), frame.workspace_size(context)));
    }
    frame.output(0).data = target;
    context.workspace = workspace_.data(), context.workspace_size = workspace_.size();
    frame.run(context);
  }

  const Group& group_;
  const Floats &x_, *residual_, &y_;
  Floats memory_;
  std::deque<Stage> stages_;
  std::vector<char> workspace_;
};

Floats run_group(const Group& group, const Floats& x, const Floats* residual) {
  if (group.first == group.last) {
    CoreCall call(Layer::op());
    group.first->describe(call);
    call.set_input("x", x.data, x.shape);
    if (residual) call.set_input("residual", residual->data, residual->shape);
    return call.run();
  }
  const Floats y(group.last->y);
  std::exception_ptr failure;
  for_each_share(y.shape[0] * y.shape[1], true, [&](int64_t first, int64_t end) {
    try {
      Bands(group, x, residual, y).run(first, end);
    } catch (...) {
#pragma omp critical(lightop_band_failure)
      failure = std::current_exception();
    }
  });
  if (failure) with_paddle_errors([&] { std::rethrow_exception(failure); });
  return y;
}

// Each layer's weight is followed by its bias, if it has one. Its attributes are conv2d_packed's, by position.
std::vector<Layer> read_layers(Kernel* kernel) {
  const size_t count = kernel->AttrAt<int>(0);
  // AttrAt would give copies, which the layers outlive.
  const auto& integers = paddle::any_cast<const std::vector<int64_t>&>(kernel->Attrs().at(1));
  const auto& reals = paddle::any_cast<const std::vector<float>&>(kernel->Attrs().at(2));
  const size_t each = integers.size() / std::max<size_t>(count, 1);
  require(each <= Layer::op().attrs.size(), kNeedsNewerLightop);
  std::vector<Layer> layers;
  for (size_t i = kernel->InputRangeAt(2).first; i < kernel->InputRangeAt(2).second; ++i) {
    Floats parameter(kernel->InputAt(i));
    if (parameter.shape.size() == 1 && !layers.empty()) {
      layers.back().bias = std::move(parameter);
    } else {
      layers.emplace_back(std::move(parameter), integers.data() + layers.size() * each,
                          reals.data() + layers.size() * each, each);
    }
  }
  require(layers.size() == count && reals.size() == integers.size(), "a sequence of convolutions is damaged");
  return layers;
}

void conv2d_sequence(Kernel* kernel) {
  Floats image(kernel->InputAt(0));
  const std::optional<Floats> residual = optional_floats(kernel, 1);
  std::vector<Layer> layers = read_layers(kernel);
  auto residual_of = [&](const Layer* layer) { return residual && layer == &layers.back() ? &*residual : nullptr; };
  const Ints* shape = &image.shape;
  for (Layer& layer : layers) layer.measure(*shape, residual_of(&layer)), shape = &layer.y;
  for (const Group& group : cut_into_groups(layers)) {
    image = run_group(group, image, residual_of(group.last));
  }
  kernel->ValidateAndAssignOutputs({image.tensor});
}

const bool registered_sequence = [] {
  register_op("conv2d_sequence", {"x", paddle::Optional("residual"), paddle::Vec("parameters")},
              {"layers: int", "integers: std::vector<int64_t>", "reals: std::vector<float>"}, conv2d_sequence);
  return true;
}();

}  // namespace
}  // namespace lightop::pass_ops
