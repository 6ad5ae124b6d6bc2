// Copies the values that Paddle would otherwise lose.
#include <map>
#include <tuple>

#include "rewrites.h"

namespace lightop::passes {
namespace {

Value copy_of(Value value, Editor& editor) {
  return editor.add("pd_op.assign", {value}, {}, {value.type()})->result(0);
}

// Values that Paddle may find equal get one number. It knows that some ops commute; here all do.
class ValueNumbers {
 public:
  size_t of(Value value) { return by_value_.try_emplace(value, next_++).first->second; }

  void add(const Operation* op) {
    if (is_any(op, {"builtin.parameter", "data", "feed"})) return;
    std::multiset<size_t> operands;
    for (const Value operand : op->operands_source()) operands.insert(of(operand));
    std::vector<const void*> attributes;  // equal ones share their storage
    for (const std::string& name : op->info().GetAttributesName()) attributes.push_back(op->attribute(name).storage());
    for (uint32_t index = 0; index < op->num_results(); ++index) {
      by_value_[op->result(index)] =
          by_recipe_.try_emplace({op->name(), operands, attributes, index}, next_++).first->second;
    }
  }

 private:
  std::map<Value, size_t> by_value_;
  std::map<std::tuple<std::string, std::multiset<size_t>, std::vector<const void*>, uint32_t>, size_t> by_recipe_;
  size_t next_ = 0;
};

}  // namespace

// A loop frees those values early, even if a later op reads one. With oneDNN's layouts a conversion can happen to be
// the copy that hides this, and a program of lightop's has none.
void copy_what_loops_start_from(Editor& editor) {
  for (Operation* op : editor.ops()) {
    if (kind(op) != "while") continue;
    editor.insert_before(op);
    for (uint32_t index = 1; index < op->num_operands(); ++index) {
      const Value start = op->operand_source(index);
      // Paddle recognises a variable that the loop is the first to set by the `full` that stands in for it.
      if (!is_tensor(start) || (is_any(producer(start), {"assign", "full"}) && start.HasOneUse())) continue;
      op->operand(index).set_source(copy_of(start, editor));
    }
  }
}

// Paddle merges equal ops, and a rewrite can make ops equal. Two outputs that become one value keep one name. A loop
// that is given an outer list in place of its own frees the list's tensors after the first turn.
void copy_what_must_not_merge(Editor& editor) {
  ValueNumbers numbers;
  std::set<size_t> outputs;
  std::map<size_t, const pir::Block*> first_with_list;
  auto merges_wrongly = [&](Operation* op) {
    if (kind(op) == "fetch") return !outputs.insert(numbers.of(op->operand_source(0))).second;
    if (kind(op) != "builtin.combine") return false;
    return first_with_list.try_emplace(numbers.of(op->result(0)), op->GetParent()).first->second != op->GetParent();
  };
  for (Operation* op : editor.ops()) {
    numbers.add(op);
    while (op->num_operands() > 0 && is_tensor(op->operand_source(0)) && merges_wrongly(op)) {
      editor.insert_before(op);
      op->operand(0).set_source(copy_of(op->operand_source(0), editor));
      numbers.add(producer(op->operand_source(0)));
      numbers.add(op);
    }
  }
}

}  // namespace lightop::passes
