// Stops Paddle from registering lightop's ops again, with a warning for each.
//
// It goes through all custom ops when it makes its first predictor, and whenever it loads a library of them. It skips
// those that are in its dialect's list, but it looks for "name" there and has written "custom_op.name".
#include "paddle/extension.h"
#include "paddle/fluid/pir/dialect/operator/ir/op_dialect.h"

namespace lightop {

using paddle::dialect::CustomOpDialect;

// The list is private, and an explicit instantiation may name a private member.
std::vector<const char*>& names_in(CustomOpDialect& dialect);

template <auto kMember>
struct NamesIn {
  friend std::vector<const char*>& names_in(CustomOpDialect& dialect) { return dialect.*kMember; }
};
template struct NamesIn<&CustomOpDialect::op_names_>;

}  // namespace lightop

// To be called once Paddle has loaded this library.
extern "C" __attribute__((visibility("default"))) void lightop_paddle_note_registered_names() {
  auto& dialect =
      *static_cast<lightop::CustomOpDialect*>(pir::IrContext::Instance()->GetRegisteredDialect("custom_op"));
  for (const auto& [name, definitions] : paddle::OpMetaInfoMap::Instance().GetMap()) {
    if (name.rfind("lightop_", 0) == 0) lightop::names_in(dialect).push_back(name.c_str());
  }
}
