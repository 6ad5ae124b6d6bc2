// The three transforms of Winograd's F(4x4, 3x3), on vectors of channels.
//
// They interpolate at 0, +-kNear, +-kFar and infinity. These points lose fewer bits than the textbook's +-1 and +-2.
// Interpolation's divisors are all in the result's transform, since the weights' may run many times.
#pragma once

#include <array>

#include "simd/registers.h"

namespace lightop::conv::LIGHTOP_ISA::transforms {

using namespace lightop::LIGHTOP_ISA;

constexpr float kNear = 0.625f, kFar = 1.5f, kNear2 = kNear * kNear, kFar2 = kFar * kFar;

template <size_t kCount>
using Line = std::array<Vec, kCount>;

LIGHTOP_INLINE Line<6> of_line(const Line<3>& g) {
  const Vec near = g[0] + kNear2 * g[2], far = g[0] + kFar2 * g[2];
  return {g[0], near + kNear * g[1], near - kNear * g[1], far + kFar * g[1], far - kFar * g[1], g[2]};
}

LIGHTOP_INLINE Line<6> of_line(const Line<6>& d) {
  constexpr float kProduct = kNear2 * kFar2, kSum = kNear2 + kFar2;
  const Vec near_even = d[4] - kFar2 * d[2], near_odd = d[3] - kFar2 * d[1];
  const Vec far_even = d[4] - kNear2 * d[2], far_odd = d[3] - kNear2 * d[1];
  return {d[4] - kSum * d[2] + kProduct * d[0],
          near_even + kNear * near_odd,
          near_even - kNear * near_odd,
          far_even + kFar * far_odd,
          far_even - kFar * far_odd,
          d[5] - kSum * d[3] + kProduct * d[1]};
}

LIGHTOP_INLINE Line<4> result_of_line(const Line<6>& m) {
  constexpr float kAtZero = 1 / (kNear2 * kFar2);
  constexpr float kAtNear = 1 / (2 * kNear2 * (kNear2 - kFar2)), kAtFar = 1 / (2 * kFar2 * (kFar2 - kNear2));
  const Vec near_even = m[1] + m[2], near_odd = m[1] - m[2], far_even = m[3] + m[4], far_odd = m[3] - m[4];
  return {kAtZero * m[0] + kAtNear * near_even + kAtFar * far_even,
          kAtNear * kNear * near_odd + kAtFar * kFar * far_odd,
          kAtNear * kNear2 * near_even + kAtFar * kFar2 * far_even,
          m[5] + kAtNear * kNear2 * kNear * near_odd + kAtFar * kFar2 * kFar * far_odd};
}

// Transforms the columns of a square, and then its rows. It calls load(row, column), and store(row, its line).
template <int kFrom, int kTo, class Transform, class Load, class Store>
LIGHTOP_INLINE void of_square(Transform transform, Load load, Store store) {
  Line<kFrom> rows[kTo];
  unrolled<kFrom>([&](auto column) {
    Line<kFrom> line;
    unrolled<kFrom>([&](auto row) { line[row] = load(row, column); });
    const Line<kTo> transformed = transform(line);
    unrolled<kTo>([&](auto row) { rows[row][column] = transformed[row]; });
  });
  unrolled<kTo>([&](auto row) { store(row, transform(rows[row])); });
}

// For a 3x3 filter or a 6x6 patch of the image. The 36 results go `pitch` floats apart.
template <int kSide, class Load>
LIGHTOP_INLINE void of_operand(Load load, float* target, int64_t pitch) {
  of_square<kSide, 6>([](const Line<kSide>& line) { return of_line(line); }, load,
                      [&](auto, const Line<6>& line) {
                        unrolled<6>([&](auto column) {
                          WholeStep{0}.store(target, line[column]);
                          target = opaque(target + pitch);
                        });
                      });
}

template <class Store>
LIGHTOP_INLINE void of_sums(const float* sums, int64_t pitch, Store store) {
  auto load = [&](auto row, auto column) { return WholeStep{row() * 6 * pitch}.load(opaque(sums + column() * pitch)); };
  of_square<6, 4>([](const Line<6>& line) { return result_of_line(line); }, load, store);
}

}  // namespace lightop::conv::LIGHTOP_ISA::transforms
