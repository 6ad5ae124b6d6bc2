#include "simd/activation.h"
#include "simd/math.h"

namespace lightop::LIGHTOP_ISA {
namespace {

template <int... kChoices, class Body>
void with_activation(std::integer_sequence<int, kChoices...>, int act, Body body) {
  with_constant<kChoices...>(act, body);
}

}  // namespace

void activate(int act, float parameter, const float* x, float* result, int64_t count) {
  with_activation(EveryActivation{}, act, [=](auto which) {
    for_each_step(count, [=](auto s) { s.store(result, activated<which()>(s.load(x), parameter).value); });
  });
}

void multiply_by_slope(int act, float parameter, const float* x, const float* grad, float* result, int64_t count) {
  with_activation(EveryActivation{}, act, [=](auto which) {
    for_each_step(count,
                  [=](auto s) { s.store(result, s.load(grad) * activated<which()>(s.load(x), parameter).slope); });
  });
}

}  // namespace lightop::LIGHTOP_ISA
