#include "quant_gemm/cpu/kernels.h"
#include "runtime/tuning.h"
#include "simd/integer.h"

namespace lightop::quant_gemm::LIGHTOP_ISA {

const Form& integer_form(int64_t bits, const Launch& launch) {
  bool uses_vnni = lightop::LIGHTOP_ISA::host_has_vnni();
  // Nothing tunes these, but the tests try each.
  if (tuning::has_a_say()) {
    const auto tactics = uses_vnni ? std::vector{"vnni", "plain"} : std::vector{"plain"};
    uses_vnni &= tuning::choose("quant_gemm", LIGHTOP_INT8, {{"bits", bits}}, launch.context(), tactics) == 0;
  }
  return bits == 8 ? (uses_vnni ? kW8A8Vnni : kW8A8) : (uses_vnni ? kW4A8Vnni : kW4A8);
}

}  // namespace lightop::quant_gemm::LIGHTOP_ISA
