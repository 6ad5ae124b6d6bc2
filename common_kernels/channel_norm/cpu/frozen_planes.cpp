// With frozen statistics no element waits for another. So these go through memory in order, a tile of one plane at a
// time, with the activation inside their one loop. That matches the speed of the framework's activation alone.
#include "channel_norm/cpu/frozen_planes.h"

#include "channel_norm/cpu/affine.h"
#include "simd/math.h"

namespace lightop::channel_norm::LIGHTOP_ISA {
namespace {

class PlaneTiles {
 public:
  explicit PlaneTiles(const ChannelShape& shape) : shape_(shape), per_plane_(ceil_div(shape.plane_size, kTileWidth)) {}

  int64_t count() const { return shape_.planes * shape_.channels * per_plane_; }

  // Calls body(tile, channel, offset, count).
  template <class Body>
  void run(const Launch& launch, Body body) const {
    for_each_in_parallel(count(), std::min(shape_.plane_size, kTileWidth), launch, [&](int64_t tile) {
      const int64_t line = tile / per_plane_, first = tile % per_plane_ * kTileWidth;
      body(tile, line % shape_.channels, line * shape_.plane_size + first,
           std::min(kTileWidth, shape_.plane_size - first));
    });
  }

  float total(const float* by_tile, int64_t channel) const {
    double sum = 0;
    for (int64_t plane = 0; plane < shape_.planes; ++plane) {
      for (int64_t i = 0; i < per_plane_; ++i) sum += by_tile[(plane * shape_.channels + channel) * per_plane_ + i];
    }
    return sum;
  }

 private:
  const ChannelShape& shape_;
  int64_t per_plane_;
};

struct PlaneAffine {
  template <class Step>
  LIGHTOP_INLINE Vec z(Step s, const float* x, const float* residual) const {
    const Vec normalised = (s.load(x) - mean) * gain + bias;
    return residual ? normalised + s.load(residual) : normalised;
  }

  float mean, gain, bias;
};

bool suits(const ChannelShape& shape, bool frozen) { return frozen && !shape.interleaved && !shape.is_empty(); }

}  // namespace

bool run_frozen_planes(const ChannelNormArgs& args, Launch& launch) {
  const ChannelShape shape(args, args.x);
  if (!suits(shape, args.frozen)) return false;
  const Dense xs = dense_activation(shape, args.x, launch), residuals = dense_activation(shape, args.residual, launch);
  const Dense ys = dense_activation(shape, args.y, launch);
  const FloatParameter weight(args.weight, shape.channels, 1, launch), bias(args.bias, shape.channels, 0, launch);
  const FloatParameter mean(args.running_mean, shape.channels, 0, launch);
  const FloatParameter variance(args.running_var, shape.channels, 1, launch);
  float* stats = args.stats ? args.stats.data<float>() : launch.take<float>(2 * shape.channels);
  if (launch.sizing()) return true;

  for (int64_t c = 0; c < shape.channels; ++c)
    stats[2 * c] = mean.at({})[c],
              stats[2 * c + 1] = args.running_var ? 1 / std::sqrt(variance.at({})[c] + args.eps) : 1;
  PlaneTiles(shape).run(launch, [&](int64_t, int64_t c, int64_t offset, int64_t count) {
    TileBuffer buffers[2];
    const PlaneAffine affine{stats[2 * c], stats[2 * c + 1] * weight.at({})[c], bias.at({})[c]};
    const float *x = xs.read(offset, count, buffers[0].values),
                *residual = residuals.read(offset, count, buffers[1].values);
    float *y = ys.destination(offset, buffers[0].values), parameter = args.act_param;
    with_constant(EveryAct{}, args.act, [=](auto act) {
      for_each_step(count, [=](auto s) { s.store(y, activated<act()>(affine.z(s, x, residual), parameter).value); });
    });
    ys.write(offset, count, y);
  });
  return true;
}

bool run_frozen_planes(const ChannelNormBackwardArgs& args, Launch& launch) {
  const ChannelShape shape(args, args.grad_y);
  if (!suits(shape, args.frozen) || args.grad_weight) return false;
  const PlaneTiles tiles(shape);
  // A ReLU's result has the slope of its z.
  const Dense xs = dense_activation(shape, args.y ? args.y : args.x, launch);
  const Dense residuals = dense_activation(shape, args.residual, launch);
  const Dense grad_ys = dense_activation(shape, args.grad_y, launch),
              grad_xs = dense_activation(shape, args.grad_x, launch);
  const Dense grad_residuals = dense_activation(shape, args.grad_residual, launch), saved(args.stats, launch);
  const FloatParameter weight(args.weight, shape.channels, 1, launch), bias(args.bias, shape.channels, 0, launch);
  float* sums = launch.take<float>(tiles.count());
  if (launch.sizing()) return true;

  const float* stats = saved.read(0, 2 * shape.channels, nullptr);
  tiles.run(launch, [&](int64_t tile, int64_t c, int64_t offset, int64_t count) {
    TileBuffer buffers[3];
    const float gain = (stats ? stats[2 * c + 1] : 1) * weight.at({})[c], parameter = args.act_param;
    const PlaneAffine affine =
        args.y ? PlaneAffine{0, 1, 0} : PlaneAffine{stats ? stats[2 * c] : 0, gain, bias.at({})[c]};
    const float *x = xs.read(offset, count, buffers[0].values),
                *residual = residuals.read(offset, count, buffers[1].values);
    const float* grad_y = grad_ys.read(offset, count, buffers[2].values);
    float* grad_x = grad_xs.destination(offset, buffers[0].values);
    float* grad_residual = grad_residuals ? grad_residuals.destination(offset, buffers[1].values) : nullptr;
    with_constant(EveryAct{}, args.act, [=](auto act) {
      const SumPair totals = sum_over_steps(count, [=](auto s, Vec& sum, Vec&) {
        const Vec d = s.load(grad_y) * activated<act()>(affine.z(s, x, residual), parameter).slope;
        sum += s.without_padding(d);
        s.store(grad_x, d * gain);
        if (grad_residual) s.store(grad_residual, d);
      });
      sums[tile] = totals.first;
    });
    grad_xs.write(offset, count, grad_x);
    if (grad_residual) grad_residuals.write(offset, count, grad_residual);
  });
  const StridedRows grad_bias(args.grad_bias);
  for (int64_t c = 0; grad_bias && c < shape.channels; ++c) {
    const float total = tiles.total(sums, c);
    write(grad_bias, Tile{0, c, 1}, &total);
  }
  return true;
}

}  // namespace lightop::channel_norm::LIGHTOP_ISA
