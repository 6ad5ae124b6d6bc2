#pragma once

#include "hopper.h"

namespace cute {

struct half_t {
  uint16_t bits;
};
struct bfloat16_t {
  uint16_t bits;
};
template <int kValue>
struct Int;
template <class... Extents>
struct Shape;

inline void warpgroup_arrive() {}
inline void warpgroup_commit_batch() { emulator::end_product_batch(); }
template <int kStillInFlight>
void warpgroup_wait() {
  emulator::finish_products(kStillInFlight);
}
template <class Register>
void warpgroup_fence_operand(Register&) {}

namespace SM90::GMMA {

enum class Major { K, MN };
enum class ScaleOut { Zero, One };

// The sums are consecutive floats, and a ScaleOut follows them.
template <class Element, Major kMajorB>
struct FromShared {
  template <class... Rest>
  static void fma(uint64_t a, uint64_t b, float& first, const Rest&... rest) {
    emulator::start_product({std::is_same_v<Element, bfloat16_t>, kMajorB == Major::MN,
                             (static_cast<void>(0), ..., rest) == ScaleOut::One, 2 * sizeof...(Rest), &first, b, a});
  }
};

template <class Element, Major kMajorB>
struct FromRegisters {
  template <class... Rest>
  static void fma(const uint32_t& a, uint32_t, uint32_t, uint32_t, uint64_t b, float& first, const Rest&... rest) {
    emulator::start_product({std::is_same_v<Element, bfloat16_t>, kMajorB == Major::MN,
                             (static_cast<void>(0), ..., rest) == ScaleOut::One, 2 * sizeof...(Rest), &first, b, 0,
                             &a});
  }
};

template <class A, class B, class Sum, class Shape, Major kMajorA, Major kMajorB>
std::enable_if_t<kMajorA == Major::K, FromShared<A, kMajorB>> ss_op_selector();
template <class A, class B, class Sum, class Shape, Major kMajorA, Major kMajorB>
FromRegisters<A, kMajorB> rs_op_selector();

}  // namespace SM90::GMMA
}  // namespace cute
