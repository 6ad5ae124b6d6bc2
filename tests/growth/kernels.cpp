// Plain kernels for family.py. All but write_cache take dense tensors, and float32 ones where they do arithmetic.
#include <cmath>
#include <cstring>
#include <vector>

#include "generated/as_float8_args.h"
#include "generated/crowd_args.h"
#include "generated/crowd_backward_args.h"
#include "generated/shifted_norm_args.h"
#include "generated/shifted_norm_backward_args.h"
#include "generated/sized_for_args.h"
#include "generated/write_cache_args.h"
#include "runtime/launch.h"

namespace lightop::later::baseline {
namespace {

float& at(const Tensor& tensor, int64_t index) { return tensor.data<float>()[index]; }
float value_or(const Tensor& tensor, int64_t index, float otherwise) { return tensor ? at(tensor, index) : otherwise; }
float factor_of(ShiftSign sign) { return sign == ShiftSign::kMinus ? -1 : 1; }

}  // namespace

void shifted_norm(const ShiftedNormArgs& args, Launch& launch) {
  if (launch.sizing()) return;
  const int64_t width = args.x.width();
  for (int64_t row = 0; row < args.x.rows(); ++row) {
    const float* x = &at(args.x, row * width);
    double mean = 0, variance = 0;
    for (int64_t i = 0; i < width; ++i) mean += x[i] / static_cast<double>(width);
    for (int64_t i = 0; i < width; ++i) variance += (x[i] - mean) * (x[i] - mean) / width;
    const double scale = 1 / std::sqrt(variance + args.eps);
    if (args.stats) at(args.stats, 2 * row) = mean, at(args.stats, 2 * row + 1) = scale;
    for (int64_t i = 0; i < width; ++i) {
      const float addend = value_or(args.bias, i, 0) + factor_of(args.sign) * value_or(args.shift, i, 0);
      at(args.y, row * width + i) = (x[i] - mean) * scale * (value_or(args.weight, i, 1) + args.gain) + addend;
    }
  }
}

void shifted_norm_backward(const ShiftedNormBackwardArgs& args, Launch& launch) {
  if (launch.sizing()) return;
  const int64_t width = args.x.width();
  for (const Tensor& sums : {args.grad_weight, args.grad_bias, args.grad_shift}) {
    if (sums) std::fill_n(sums.data<float>(), width, 0.f);
  }
  std::vector<double> normal(width), weighted(width);
  for (int64_t row = 0; row < args.x.rows(); ++row) {
    const float mean = at(args.stats, 2 * row), scale = at(args.stats, 2 * row + 1);
    double common = 0, along = 0;
    for (int64_t i = 0; i < width; ++i) {
      const float grad = at(args.grad_y, row * width + i);
      normal[i] = (at(args.x, row * width + i) - mean) * scale;
      weighted[i] = grad * (value_or(args.weight, i, 1) + args.gain);
      common += weighted[i] / width;
      along += weighted[i] * normal[i] / width;
      if (args.grad_weight) at(args.grad_weight, i) += grad * normal[i];
      if (args.grad_bias) at(args.grad_bias, i) += grad;
      if (args.grad_shift) at(args.grad_shift, i) += grad * factor_of(args.sign);
    }
    for (int64_t i = 0; args.grad_x && i < width; ++i) {
      at(args.grad_x, row * width + i) = scale * (weighted[i] - common - normal[i] * along);
    }
  }
}

void write_cache(const WriteCacheArgs& args, Launch& launch) {
  if (launch.sizing()) return;
  const int bytes = dtype_bytes(args.cache.dtype());
  auto element = [&](const Tensor& tensor, int64_t sample, int64_t token, int64_t i) {
    return tensor.data() + bytes * (sample * tensor.stride(0) + token * tensor.stride(1) + i * tensor.stride(2));
  };
  for (int64_t sample = 0; sample < args.rows.size(0); ++sample) {
    for (int64_t token = 0; token < args.rows.size(1); ++token) {
      for (int64_t i = 0; i < args.rows.size(2); ++i) {
        std::memcpy(element(args.cache, sample, args.position + token, i), element(args.rows, sample, token, i), bytes);
      }
    }
  }
}

void crowd(const CrowdArgs& args, Launch& launch) {
  if (launch.sizing()) return;
  for (int64_t i = 0; i < args.x.elements(); ++i) at(args.y, i) = at(args.x, i) * args.factor;
  at(args.count, 0) += 1;
}

void crowd_backward(const CrowdBackwardArgs& args, Launch& launch) {
  if (launch.sizing()) return;
  for (int64_t i = 0; i < args.grad_y.elements(); ++i) at(args.grad_x, i) = at(args.grad_y, i) * args.factor;
}

void as_float8(const AsFloat8Args& args, Launch& launch) {
  if (!launch.sizing()) std::memcpy(args.y.data(), args.bits.data(), args.bits.elements());
}

void sized_for(const SizedForArgs& args, Launch& launch) {
  launch.take<char>(4096, launch.context().device_index + 1);
  if (!launch.sizing()) *args.y.data<int64_t>() = launch.workspace_given() / 4096 - 1;
}

}  // namespace lightop::later::baseline
