// Registers the passes, and settles where they run among Paddle's own.
//
// Paddle runs a config's custom passes first, and then one of its lists: for the GPU, for oneDNN or for the plain CPU.
// Two passes must run at other places, so loading the adapter adds them to those lists. Neither touches a program that
// has no op of lightop's and has not met the switch.
#include "paddle/common/flags.h"
#include "rewrites.h"

COMMON_DECLARE_bool(use_mkldnn);
COMMON_DECLARE_bool(use_onednn);

// Declared here, because the wheel lacks their header.
namespace paddle {
extern __attribute__((visibility("default"))) std::vector<std::string> kPirCpuPasses, kPirGpuPasses, kPirOnednnPasses;
}  // namespace paddle

namespace lightop::passes {
namespace {

class ProgramPass : public pir::Pass {
 public:
  using Body = std::function<void(ProgramPass&)>;

  ProgramPass(const std::string& name, Body body) : pir::Pass(name, /*opt_level=*/0), body_(std::move(body)) {}

  bool on_cpu() { return Editor(*this, module_).on_cpu(); }

  void apply(void (*rewrite)(Editor&)) {
    // oneDNN has this program already: it was saved after oneDNN's passes, or a flag gives it every op of the process.
    if (has_op("onednn_op.") || (on_cpu() && (FLAGS_use_onednn || FLAGS_use_mkldnn))) return;
    Editor editor(*this, module_);
    rewrite(editor);
    editor.erase_unused();
    copy_what_must_not_merge(editor);
  }

  bool has_op(const std::string& prefix) const {
    bool found = false;
    module_->Walk([&](Operation* op) { found = found || op->name().rfind(prefix, 0) == 0; });
    return found;
  }

  // Notes on the program, for later passes. They are not saved.
  void note(const char* fact) { module_->set_attribute(fact, pir::BoolAttribute::get(module_->ir_context(), true)); }
  bool is_noted(const char* fact) const { return module_->HasAttribute(fact); }

  // The predictor does not ask whether its list of passes ran to the end.
  void skip_later_passes() { SignalPassFailure(); }

 protected:
  bool CanApplyOn(Operation* op) const override { return kind(op) == "builtin.module"; }

  void Run(Operation* module) override {
    module_ = module;
    body_(*this);
  }

 private:
  Body body_;
  Operation* module_ = nullptr;
};

constexpr char kSwitchedOn[] = "lightop_switched_on", kRowsWait[] = "lightop_rows_wait";

// Whichever of the passes comes first makes the program lightop's.
void switch_on(ProgramPass& pass) {
  if (pass.is_noted(kSwitchedOn)) return;
  if (pass.on_cpu()) pass.apply(simplify), pass.apply(swap_image_moves);
  pass.apply(copy_what_loops_start_from);
  pass.note(kSwitchedOn);
}

void conv_pass(ProgramPass& pass) {
  switch_on(pass);
  pass.apply(fuse_convolutions);
}

// Softmax and layer norm are parts of Paddle's own GPU fusions, which gain more. So there the swaps come after them.
void row_pass(ProgramPass& pass) {
  switch_on(pass);
  if (!pass.on_cpu()) return pass.note(kRowsWait);
  for (const auto rewrite : {fuse_attention, fuse_linear_layers, swap_row_ops, swap_box_suppression})
    pass.apply(rewrite);
}

void layout_pass(ProgramPass& pass) {
  switch_on(pass);
  pass.apply(choose_layouts);
  if (pass.on_cpu()) pass.apply(join_convolutions);
}

void subgraph_pass(ProgramPass& pass) {
  switch_on(pass);
  if (pass.on_cpu()) pass.apply(join_subgraphs);
}

void gpu_pass(ProgramPass& pass) {
  if (pass.is_noted(kRowsWait)) pass.apply(swap_row_ops);
  if (pass.has_op("custom_op.lightop_")) pass.apply(let_results_follow_precision);
}

// Takes the place of all of oneDNN's passes, so that no tensor ever has oneDNN's layout.
//
// Those passes, and the executor after them, assume that images come from oneDNN's own convolutions. On plain ones
// they alias, permute and misread tensors. So a program is either theirs or lightop's.
void onednn_pass(ProgramPass& pass) {
  if (!pass.is_noted(kSwitchedOn)) {
    if (!pass.has_op("custom_op.lightop_")) return;
    // A model that was exported with lightop's ops would otherwise lose oneDNN's fusions and gain none.
    for (const auto other_pass : {conv_pass, row_pass, layout_pass, subgraph_pass}) other_pass(pass);
  }
  if (FLAGS_use_onednn || FLAGS_use_mkldnn) return;
  pass.apply(call_onednn_on_plain_memory);
  pass.skip_later_passes();
}

std::string register_pass(const std::string& name, const ProgramPass::Body& body) {
  pir::PassRegistry::Instance().Insert(name, [=] { return std::make_unique<ProgramPass>(name, body); });
  return name;
}

const bool registered_passes = [] {
  register_pass("lightop_conv_pass", conv_pass);
  register_pass("lightop_row_pass", row_pass);
  register_pass("lightop_layout_pass", layout_pass);
  register_pass("lightop_subgraph_pass", subgraph_pass);
  paddle::kPirGpuPasses.push_back(register_pass("lightop_gpu_pass", gpu_pass));
  // oneDNN's list begins with the plain CPU's, which stays.
  std::vector<std::string>&onednn = paddle::kPirOnednnPasses, &plain = paddle::kPirCpuPasses;
  const auto first_own = std::mismatch(onednn.begin(), onednn.end(), plain.begin(), plain.end()).first;
  onednn.insert(first_own, register_pass("lightop_onednn_pass", onednn_pass));
  return true;
}();

}  // namespace
}  // namespace lightop::passes
