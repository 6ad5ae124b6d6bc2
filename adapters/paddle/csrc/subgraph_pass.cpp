// Joins each run of lightop's ops on the CPU into one op, for subgraph_op.cpp to run.
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "rewrites.h"
#include "subgraph.h"

namespace lightop::passes {
namespace {

using OpMeta = paddle::OpMetaInfoHelper;

constexpr char kSubgraph[] = "custom_op.lightop_subgraph";

// Null for an op that is not lightop's.
const paddle::OpMetaInfo* definition_of(const Operation* op) {
  const std::string name = op->name(), dialect = "custom_op.";
  if (name.rfind(dialect + "lightop_", 0) != 0) return nullptr;
  const auto& ops = paddle::OpMetaInfoMap::Instance().GetMap();
  const auto found = ops.find(name.substr(dialect.size()));
  return found == ops.end() ? nullptr : &found->second.front();
}

bool is_combine(const Operation* op) { return kind(op) == "builtin.combine"; }

// The tensors that an operand stands for: none, itself, or those of a list.
std::vector<Value> tensors_of(Value operand) {
  if (is_combine(producer(operand))) return producer(operand)->operands_source();
  return is_present(operand) ? std::vector{operand} : std::vector<Value>{};
}

bool can_be_step(const Operation* op) {
  const paddle::OpMetaInfo* definition = definition_of(op);
  if (!definition || !OpMeta::GetInplaceMap(*definition).empty() || kind(op) == kSubgraph) return false;
  const std::vector<Value> operands = op->operands_source(), results = op->results();
  auto is_readable = [&](Value operand) {
    return !is_present(operand) || is_tensor(operand) || (is_combine(producer(operand)) && only_user(operand));
  };
  return std::all_of(operands.begin(), operands.end(), is_readable) &&
         std::all_of(results.begin(), results.end(), is_tensor);
}

class SubgraphWriter {
 public:
  SubgraphWriter(const std::vector<Operation*>& steps, Editor& editor) : steps_(steps), editor_(editor) {
    for (Operation* step : steps) {
      for (const Value operand : step->operands_source()) {
        if (is_combine(producer(operand))) inside_.insert(producer(operand));
        for (const Value tensor : tensors_of(operand)) {
          if (!inside_.count(producer(tensor)) && !last_step_.count(tensor)) inputs_.push_back(tensor);
          last_step_[tensor] = step;
        }
      }
      inside_.insert(step);
      for (const Value result : step->results()) last_step_[result] = step;
    }
    slots_ = inputs_;
    for (Operation* step : steps) {
      for (const Value result : step->results()) {
        slots_.push_back(result);
        const std::vector<Operation*> readers = users(result);
        if (std::all_of(readers.begin(), readers.end(), [&](Operation* op) { return inside_.count(op); })) continue;
        results_.push_back(result);
        last_step_[result] = nullptr;
      }
    }
  }

  void replace_steps() {
    if (results_.empty()) return;
    write_slots(results_);
    integers_.insert(integers_.end(), {static_cast<int64_t>(slots_.size()), static_cast<int64_t>(steps_.size())});
    for (Operation* step : steps_) write_step(step);

    pir::Builder& builder = editor_.builder();
    editor_.insert_before(steps_.back());
    std::vector<pir::Type> types;
    for (const Value result : results_) types.push_back(result.type());
    types.resize(kMostSubgraphResults, editor_.tensor_type({0}, DataType::FLOAT32));
    Operation* subgraph = editor_.add(kSubgraph, {editor_.combine(inputs_)},
                                      {{"integers", editor_.int64_array(integers_)},
                                       {"reals", builder.array_attr(reals_)},
                                       {"texts", builder.array_attr(texts_)}},
                                      types);
    for (size_t i = 0; i < results_.size(); ++i) results_[i].ReplaceAllUsesWith(subgraph->result(i));
    for (auto step = steps_.rbegin(); step != steps_.rend(); ++step) {
      const std::vector<Value> operands = (*step)->operands_source();
      (*step)->Erase();
      for (const Value operand : operands) {
        if (is_combine(producer(operand))) producer(operand)->Erase();
      }
    }
  }

 private:
  void write_step(Operation* step) {
    const paddle::OpMetaInfo& definition = *definition_of(step);
    texts_.push_back(editor_.builder().str_attr(OpMeta::GetOpName(definition)));
    integers_.push_back(step->num_operands());
    std::vector<Value> touched = step->results();
    for (const Value operand : step->operands_source()) {
      const std::vector<Value> tensors = tensors_of(operand);
      write_slots(tensors);
      touched.insert(touched.end(), tensors.begin(), tensors.end());
    }
    integers_.push_back(OpMeta::GetAttrs(definition).size());
    for (const std::string& declaration : OpMeta::GetAttrs(definition)) {
      const std::vector<std::string> name_and_type = paddle::ParseAttrStr(declaration);
      write_attribute(step->attribute(name_and_type.at(0)), name_and_type.at(1));
    }
    write_slots(step->results());
    touched.erase(std::remove_if(touched.begin(), touched.end(), [&](Value each) { return last_step_[each] != step; }),
                  touched.end());
    write_slots(touched);
  }

  void write_slots(const std::vector<Value>& tensors) {
    integers_.push_back(tensors.size());
    for (const Value each : tensors)
      integers_.push_back(std::find(slots_.begin(), slots_.end(), each) - slots_.begin());
  }

  void write_attribute(pir::Attribute attribute, const std::string& type) {
    static const std::map<std::string, StoredType> types{{"bool", StoredType::kBool},
                                                         {"int", StoredType::kInt},
                                                         {"int64_t", StoredType::kInt64},
                                                         {"float", StoredType::kFloat},
                                                         {"std::string", StoredType::kText},
                                                         {"std::vector<int>", StoredType::kIntList},
                                                         {"std::vector<int64_t>", StoredType::kInt64List},
                                                         {"std::vector<float>", StoredType::kFloatList}};
    integers_.push_back(static_cast<int64_t>(types.at(type)));
    const auto list = attribute.dyn_cast<pir::ArrayAttribute>();
    if (list) integers_.push_back(list.size());
    for (const pir::Attribute value : list ? list.AsVector() : std::vector{attribute}) {
      if (value.isa<pir::StrAttribute>()) {
        texts_.push_back(value);
      } else if (value.isa<pir::FloatAttribute>()) {
        reals_.push_back(value);
      } else {
        const auto wide = value.dyn_cast<pir::Int64Attribute>();
        integers_.push_back(wide ? wide.data() : static_cast<int64_t>(as_number(value)));
      }
    }
  }

  const std::vector<Operation*>& steps_;
  Editor& editor_;
  std::unordered_set<const Operation*> inside_;
  std::unordered_map<Value, const Operation*> last_step_;  // that needs it. Null for a result of the subgraph
  std::vector<Value> inputs_, results_, slots_;
  Ints integers_;
  std::vector<pir::Attribute> reals_, texts_;
};

// Steps wait to run at the place of the last, so a run ends at an op that reads their results or may write anything.
class Runs {
 public:
  void add_step(Operation* op) {
    const bool continues = is_open_ && op->GetParent() == runs.back().back()->GetParent() &&
                           reads_left_.size() + op->num_results() <= kMostSubgraphResults;
    if (!continues) runs.emplace_back(), reads_left_.clear();
    is_open_ = true;
    runs.back().push_back(op);
    for (const Value operand : op->operands_source()) {
      for (const Value tensor : tensors_of(operand)) {
        if (makes(tensor) && --reads_left_[tensor] == 0) reads_left_.erase(tensor);
      }
    }
    for (const Value result : op->results()) {
      if (!result.use_empty()) reads_left_[result] = result.use_count();
    }
  }

  void pass_over(const Operation* op) {
    const std::vector<Value> operands = op->operands_source();
    const bool reads = std::any_of(operands.begin(), operands.end(), [&](Value each) { return makes(each); });
    if (reads || op->num_regions() > 0 || op->name().back() == '_') is_open_ = false;
  }

  // Whether the open run does.
  bool makes(Value value) const { return is_open_ && reads_left_.count(value); }

  std::vector<std::vector<Operation*>> runs;

 private:
  bool is_open_ = false;
  std::unordered_map<Value, size_t> reads_left_;  // of each value that would be a result if the run ended here
};

// Paddle folds the others, if they stay out of subgraphs.
std::unordered_set<const Operation*> ops_that_vary(const Editor& editor) {
  std::unordered_set<const Operation*> varying{nullptr};  // which makes a loop's variables
  for (const Operation* op : editor.ops()) {
    bool varies = is_any(op, {"data", "feed"}) || op->num_regions() > 0;
    for (const Value operand : op->operands_source()) varies |= is_present(operand) && varying.count(producer(operand));
    if (varies) varying.insert(op);
  }
  return varying;
}

// That of a reshape which does what the op does, if it is known.
std::optional<Ints> reshape_target(const Operation* op) {
  if (kind(op) == "reshape") return constant_ints(op->operand_source(1));
  if (kind(op) != "flatten" || number(op, "start_axis") != 1) return {};
  Ints shape = shape_of(op->result(0));
  if (shape.size() < 2 || *std::min_element(shape.begin() + 1, shape.end()) <= 0) return {};
  shape[0] = 0;  // keeps the batch size
  return shape;
}

// The result shares its input's memory, so that must be lightop's and have no other reader.
Operation* as_reshaping_step(Operation* op, const Runs& runs, Editor& editor) {
  const std::optional<Ints> shape = reshape_target(op);
  if (!shape) return nullptr;
  const Value x = op->operand_source(0);
  if (!runs.makes(x) || only_user(x) != op) return nullptr;
  editor.replace(op, "reshape", {x}, {{"shape", editor.int64_array(*shape)}});
  return only_user(x);
}

}  // namespace

void join_subgraphs(Editor& editor) {
  const std::unordered_set<const Operation*> varying = ops_that_vary(editor);
  auto is_step = [&](const Operation* op) { return op && varying.count(op) && can_be_step(op); };
  Runs runs;
  for (Operation* op : editor.ops()) {
    if (is_combine(op) && is_step(only_user(op->result(0)))) {
      // So that no run ends between the two.
      Operation* step = only_user(op->result(0));
      op->MoveTo(step->GetParent(), *step);
    } else if (is_step(op)) {
      runs.add_step(op);
    } else if (Operation* step = as_reshaping_step(op, runs, editor)) {
      runs.add_step(step);
    } else {
      runs.pass_over(op);
    }
  }
  for (const std::vector<Operation*>& steps : runs.runs) {
    if (steps.size() > 1) SubgraphWriter(steps, editor).replace_steps();
  }
}

}  // namespace lightop::passes
