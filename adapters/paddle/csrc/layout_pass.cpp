// Makes the ops between fused convolutions work in NHWC too, so that transposes remain only at a region's borders.
//
// A region is a set of ops that have an NHWC form and are joined by images. It changes layout as a whole, and only if
// that leaves fewer transposes. Each op then goes between transposes, and those inside the region cancel.
#include "nhwc_forms.h"
#include "report.h"
#include "rewrites.h"
#include "transposes.h"

namespace lightop::passes {
namespace {

struct Region {
  std::set<Operation*> ops;  // with the builtin ops that list or unlist their images
  std::set<Value> read, made;
};

using FormsByOp = std::map<Operation*, NhwcForm>;

std::vector<Region> find_regions(const FormsByOp& forms) {
  std::map<Value, std::vector<Operation*>> touching;
  for (const auto& [op, form] : forms) {
    for (const pir::OpOperand input : form.inputs) touching[input.source()].push_back(op);
    for (const Value output : form.outputs) touching[output].push_back(op);
  }
  std::vector<Region> regions;
  std::set<Operation*> seen;
  for (const auto& entry : forms) {
    if (!seen.insert(entry.first).second) continue;
    Region& region = regions.emplace_back();
    std::vector<Operation*> waiting{entry.first};
    auto reach = [&](std::set<Value>& images, Value image) {
      images.insert(image);
      for (Operation* op : touching[image]) {
        if (seen.insert(op).second) waiting.push_back(op);
      }
    };
    while (!waiting.empty()) {
      Operation* op = waiting.back();
      waiting.pop_back();
      region.ops.insert(op);
      for (const pir::OpOperand input : forms.at(op).inputs) {
        region.ops.insert(input.owner());
        reach(region.read, input.source());
      }
      for (const Value output : forms.at(op).outputs) reach(region.made, output);
    }
  }
  return regions;
}

// How many fewer transposes there would be with the region in NHWC.
double transposes_saved(const Region& region) {
  constexpr double kReshapeCost = 1.0 / 16;
  std::set<Value> images = region.read;
  images.insert(region.made.begin(), region.made.end());
  double saved = 0;
  for (const Value image : images) {
    bool wanted_in_nhwc = false, wanted_in_nchw = false;
    for (Operation* user : users(image)) {
      if (region.ops.count(user) || reads_extents_in_any_layout(user)) continue;
      (permutation(user) == kToNhwc ? wanted_in_nhwc : wanted_in_nchw) = true;
    }
    const bool comes_from_nhwc = permutation(producer(image)) == kToNchw;
    const int count = region.made.count(image) ? wanted_in_nhwc - wanted_in_nchw
                      : comes_from_nhwc        ? !wanted_in_nchw
                                               : -!wanted_in_nhwc;
    saved += count * (is_one_pixel(shape_of(image)) ? kReshapeCost : 1);
  }
  return saved;
}

void change_to_nhwc(Operation* op, const NhwcForm& form, Editor& editor) {
  editor.insert_before(op);
  Values inputs;
  for (const pir::OpOperand input : form.inputs) {
    const Operation* before = producer(input.source());
    const bool is_at_hand = permutation(before) == kToNchw && !may_be_overwritten(before->operand_source(0));
    inputs.push_back(is_at_hand ? before->operand_source(0) : editor.transpose(input.source(), kToNhwc));
  }
  const Values outputs = form.add(inputs);
  for (size_t i = 0; i < outputs.size(); ++i) form.outputs[i].ReplaceAllUsesWith(editor.transpose(outputs[i], kToNchw));
  if (op->use_empty()) editor.erase({op});  // a split goes later, with the ops that unlist its pieces
}

void grow_nhwc_regions(Editor& editor) {
  NhwcForms known(editor);
  FormsByOp forms;
  const std::vector<Operation*> ops = editor.ops();
  for (Operation* op : ops) {
    if (std::optional<NhwcForm> form = known.of(op)) forms[op] = std::move(*form);
  }
  std::set<Operation*> chosen;
  for (const Region& region : find_regions(forms)) {
    if (transposes_saved(region) > 0) chosen.insert(region.ops.begin(), region.ops.end());
  }
  for (Operation* op : ops) {
    if (chosen.count(op) && forms.count(op)) change_to_nhwc(op, forms.at(op), editor);
  }
  editor.erase_unused();
}

// Paddle's plain NHWC kernels walk one channel at a time. As NCHW ops between transposes, these join a region instead.
void put_channels_first(Editor& editor) {
  for (Operation* op : editor.ops()) {
    const bool has_form = is_batch_norm(op) || is_resize(op) || is_any(op, {"channel_shuffle", "group_norm", "pool2d"});
    if (!has_form || text(op, "data_format") != "NHWC" || !is_image(op->result(0))) continue;
    op->set_attribute("data_format", editor.builder().str_attr("NCHW"));
    editor.insert_before(op);
    op->operand(0).set_source(editor.transpose(op->operand_source(0), kToNchw));
    Value y = op->result(0);
    y.set_type(editor.permuted_type(y, kToNchw));
    editor.builder().SetInsertionPointAfter(op);
    const Value restored = editor.transpose(y, kToNhwc);
    y.ReplaceUsesWithIf(restored, [&](pir::OpOperand use) { return use.owner() != producer(restored); });
  }
}

void report_transposes(const Editor& editor) {
  for (const Operation* op : editor.ops()) {
    if (kind(op) != "transpose") continue;
    auto name = [](const Operation* other) {
      const std::string full = other ? kind(other) : "argument";
      return full.substr(full.find('.') + 1);
    };
    Names readers;
    for (const Operation* user : users(op->result(0))) readers.insert(name(user));
    std::string joined;
    for (const std::string& reader : readers) joined += (joined.empty() ? "" : ", ") + reader;
    const Value x = op->operand_source(0);
    report({"transpose", shape_text(shape_of(x)), shape_text(shape_of(op->result(0))), name(producer(x)), joined});
  }
}

}  // namespace

void choose_layouts(Editor& editor) {
  if (editor.on_cpu()) put_channels_first(editor);
  cancel_inverses(editor);
  grow_nhwc_regions(editor);
  read_extents_before_transposes(editor);
  cancel_inverses(editor);
  reshape_single_pixels(editor);
  report_transposes(editor);
  if (editor.on_cpu()) swap_cpu_elementwise_ops(editor);
}

}  // namespace lightop::passes
