// A tile of sums in registers, a few pixels by a few vectors of channels: how it starts from the bias, and how it
// takes the residual and the activation on its way to the result.
#pragma once

#include <cmath>

#include "conv/cpu/operands.h"
#include "simd/activation.h"
#include "simd/registers.h"
#include "simd/row_bands.h"
#include "simd/tasks.h"

namespace lightop::conv::LIGHTOP_ISA {

using namespace lightop::LIGHTOP_ISA;

// Where a vector of output channels begins, in panels of `depth` rows.
LIGHTOP_INLINE int64_t panel_offset(uint64_t channel, int64_t depth) {
  return channel / kPanelLanes * kPanelLanes * depth + channel % kPanelLanes;
}

struct Epilogue {
  // The cheap activations are applied in registers, and the others by a second pass while the result is in cache.
  enum Kind { kIdentity, kClamp, kHardswish, kSecondPass };

  Epilogue(const ConvArgs& args, const ConvShape& shape, Launch& launch)
      : bias(FloatParameter(args.bias, shape.out_channels, 0, launch).at({})),
        residual(dense_nhwc(args, args.residual, launch)),
        y(args.y.data<float>()),
        channels(shape.out_channels),
        act(args.act),
        parameter(args.act_param),
        ceiling(act == Act::kRelu    ? INFINITY
                : act == Act::kRelu6 ? 6
                                     : parameter),
        scales(scales_result(args)),
        scale(args.out_scale),
        shift(args.out_shift) {
    if (act == Act::kIdentity) kind = kIdentity;
    if (act == Act::kRelu || act == Act::kRelu6 || act == Act::kClippedRelu) kind = kClamp;
    if (act == Act::kHardswish) kind = kHardswish;
  }

  // Stores the sums as they are.
  Epilogue without_finish() const {
    Epilogue plain = *this;
    plain.residual = nullptr, plain.kind = kIdentity, plain.scales = false;
    return plain;
  }

  // To be called once for each part of the result, after its tiles have been stored.
  void second_pass(int64_t first_pixel, int64_t pixels, int64_t first_channel, int64_t count) const {
    if (kind != kSecondPass) return;
    if (count == channels) count *= pixels, pixels = 1;
    for (int64_t pixel = first_pixel; pixel < first_pixel + pixels; ++pixel) {
      float* values = y + pixel * channels + first_channel;
      activate(act, parameter, values, values, count);
      if (scales) for_each_step(count, [=](auto s) { s.store(values, s.load(values) * scale + shift); });
    }
  }

  const float *bias, *residual;
  float* y;
  int64_t channels;
  Act act;
  float parameter, ceiling;
  bool scales;
  float scale, shift;
  Kind kind = kSecondPass;
};

// Its methods take the step of its last vector, which may be partial. `last.at` is that vector's first channel.
template <int kPixels, int kVectors>
struct SumTile {
  template <int kVector, class Step>
  LIGHTOP_INLINE static auto step_of(Step last) {
    if constexpr (kVector == kVectors - 1) {
      return last;
    } else {
      return WholeStep{last.at - (kVectors - 1 - kVector) * kLanes};
    }
  }

  template <class Step>
  LIGHTOP_INLINE void start(const Epilogue& epilogue, Step last) {
    unrolled<kVectors>([&](auto v) {
      const Vec bias = step_of<v()>(last).load(epilogue.bias);
      unrolled<kPixels>([&](auto p) { sums[p][v] = bias; });
    });
  }

  // From sums that were stored without their finish.
  template <class Step>
  LIGHTOP_INLINE void resume(const Epilogue& epilogue, Step last, int64_t first_pixel) {
    const float* stored = epilogue.y + first_pixel * epilogue.channels;
    unrolled<kPixels>([&](auto p) {
      unrolled<kVectors>([&](auto v) { sums[p][v] = step_of<v()>(last).load(stored); });
      stored = opaque(stored + epilogue.channels);
    });
  }

  // Stores the first `pixels`.
  template <class Step>
  LIGHTOP_INLINE void finish(const Epilogue& epilogue, Step last, int64_t first_pixel, int pixels = kPixels) {
    const int64_t pitch = epilogue.channels;
    Step relative = last;
    relative.at = 0;
    auto for_each_stored = [&](auto* image, auto body) {
      image = opaque(image + first_pixel * pitch + last.at);
      unrolled<kPixels>([&](auto p) {
        if (p() > 0 && p() >= pixels) return;
        unrolled<kVectors>([&](auto v) { body(sums[p][v], step_of<v()>(relative), image); });
        image = opaque(image + pitch);
      });
    };
    if (epilogue.residual) {
      for_each_stored(epilogue.residual, [](Vec& sum, auto step, const float* pixel) { sum += step.load(pixel); });
    }
    if (epilogue.kind == Epilogue::kClamp) {
      const Vec ceiling = splat(epilogue.ceiling);
      transform([&](Vec x) { return smaller(larger(x, Vec{}), ceiling); });
    } else if (epilogue.kind == Epilogue::kHardswish) {
      transform([](Vec x) { return x * (smaller(larger(x + 3.f, Vec{}), splat(6)) * (1.f / 6)); });
    }
    if (epilogue.scales && epilogue.kind != Epilogue::kSecondPass) {
      const Vec scale = splat(epilogue.scale), shift = splat(epilogue.shift);
      transform([&](Vec x) { return x * scale + shift; });
    }
    for_each_stored(epilogue.y, [](Vec sum, auto step, float* pixel) { step.store(pixel, sum); });
  }

  template <class Function>
  LIGHTOP_INLINE void transform(Function function) {
    unrolled<kPixels>([&](auto p) { unrolled<kVectors>([&](auto v) { sums[p][v] = function(sums[p][v]); }); });
  }

  Vec sums[kPixels][kVectors];
};

}  // namespace lightop::conv::LIGHTOP_ISA
