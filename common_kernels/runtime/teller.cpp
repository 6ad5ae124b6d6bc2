#include "runtime/teller.h"

namespace lightop {

int64_t BreakEven::of(std::string_view name, const Setting& setting) {
  for (const BreakEven* each = first_; each; each = each->next_) {
    if (each->name_ == name) return each->size_(setting);
  }
  return -1;
}

}  // namespace lightop

int64_t lightop_private_break_even(const char* name, const char* framework, int32_t device, int32_t dtype,
                                   int32_t training, int32_t recorded) {
  return lightop::BreakEven::of(name, {framework, device, dtype, training != 0, recorded != 0});
}
