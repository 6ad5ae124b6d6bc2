// What it takes to open the optimised models that lightop 0.1 saved. The passes write none of this.
#include "pass_ops.h"

// Declared here, because the wheel lacks its header.
namespace pir {
class __attribute__((visibility("default"))) DialectIdMap {
 public:
  static DialectIdMap* Instance();
  void insert(const std::string& name, const std::string& id_in_files);
};
}  // namespace pir

namespace lightop::pass_ops {
namespace {

void combine(Kernel* kernel) {
  const Floats a(kernel->InputAt(0)), b(kernel->InputAt(1));
  kernel->ValidateAndAssignOutputs({arithmetic(kernel->AttrAt<bool>(0) ? "multiply" : "add", a, b)});
}

// Those models hold oneDNN's ops, which permute plain images if an NHWC model has set a flag on this thread.
void clear_flag(Kernel* kernel) {
  // Found by name, because some wheels have no oneDNN.
  static const auto thread_state =
      reinterpret_cast<void* (*)()>(dlsym(RTLD_DEFAULT, "_ZN3phi25OneDNNContextThreadLocals5fetchEv"));
  static const auto set_layout = reinterpret_cast<void (*)(void*, phi::DataLayout)>(
      dlsym(RTLD_DEFAULT, "_ZN3phi25OneDNNContextThreadLocals4Body26set_cur_paddle_data_layoutEN6common10DataLayoutE"));
  if (thread_state && set_layout) set_layout(thread_state(), phi::DataLayout::NCHW);
  kernel->ValidateAndAssignOutputs({Floats(Ints(4, 0)).tensor});
}

const bool registered_for_saved_models = [] {
  register_op("nhwc_combine", {"a", "b"}, {"multiplies: bool"}, combine);
  register_op("nhwc_clear_flag", {"any_input"}, {}, clear_flag);
  // Paddle 3.3 writes the name of oneDNN's dialect in full, but reads only the names that are in this table.
  pir::DialectIdMap::Instance()->insert("onednn_op", "onednn_op");
  return true;
}();

}  // namespace
}  // namespace lightop::pass_ops
