#include "simd/activation.h"
#include "simd/math.h"

namespace lightop::LIGHTOP_ISA {

void activate(Act act, float parameter, const float* x, float* result, int64_t count) {
  with_constant(EveryAct{}, act, [=](auto which) {
    for_each_step(count, [=](auto s) { s.store(result, activated<which()>(s.load(x), parameter).value); });
  });
}

void multiply_by_slope(Act act, float parameter, const float* x, const float* grad, float* result, int64_t count) {
  with_constant(EveryAct{}, act, [=](auto which) {
    for_each_step(count,
                  [=](auto s) { s.store(result, s.load(grad) * activated<which()>(s.load(x), parameter).slope); });
  });
}

}  // namespace lightop::LIGHTOP_ISA
