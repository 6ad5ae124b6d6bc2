// Runs a subgraph of lightop's ops as one op of Paddle's. subgraph.h has its form.
//
// Paddle's executor spends about 10 us on an op, and then wakes another thread to free its inputs. That thread takes a
// core from the kernels, and the memory comes back too late to be used again while it is in cache.
#include "pass_ops.h"
#include "subgraph.h"

namespace lightop::pass_ops {
namespace {

class Tapes {
 public:
  explicit Tapes(const std::vector<paddle::any>& attributes)
      : integers_(attributes.at(0)), reals_(attributes.at(1)), texts_(attributes.at(2)) {}

  int64_t integer() { return integers_.next(); }
  const std::string& text() { return texts_.next(); }
  Ints slots() { return list<int64_t>(integers_); }

  paddle::any attribute() {
    switch (static_cast<StoredType>(integer())) {
      case StoredType::kBool:
        return integer() != 0;
      case StoredType::kInt:
        return static_cast<int>(integer());
      case StoredType::kInt64:
        return integer();
      case StoredType::kFloat:
        return reals_.next();
      case StoredType::kText:
        return text();
      case StoredType::kIntList:
        return list<int>(integers_);
      case StoredType::kInt64List:
        return list<int64_t>(integers_);
      case StoredType::kFloatList:
        return list<float>(reals_);
    }
    require(false, kNeedsNewerLightop);
    return {};
  }

 private:
  template <class Stored>
  struct Tape {
    explicit Tape(const paddle::any& attribute) : values(paddle::any_cast<const std::vector<Stored>&>(attribute)) {}

    const Stored* take(size_t count) {
      require(count <= values.size() - taken, "a subgraph is damaged");
      return values.data() + std::exchange(taken, taken + count);
    }
    const Stored& next() { return *take(1); }

    const std::vector<Stored>& values;
    size_t taken = 0;
  };

  template <class Element, class Stored>
  std::vector<Element> list(Tape<Stored>& tape) {
    const size_t count = integer();
    const Stored* first = tape.take(count);
    return {first, first + count};
  }

  Tape<int64_t> integers_;
  Tape<float> reals_;
  Tape<std::string> texts_;
};

using Tensors = std::vector<paddle::Tensor>;

Tensors gathered(const Tensors& tensors, const Ints& slots) {
  Tensors found;
  for (const int64_t slot : slots) found.push_back(tensors.at(slot));
  return found;
}

void run_step(Tapes& tapes, Tensors& tensors) {
  const auto& ops = paddle::OpMetaInfoMap::Instance().GetMap();
  const auto op = ops.find(tapes.text());
  require(op != ops.end(), kNeedsNewerLightop);
  Kernel kernel;
  for (int64_t left = tapes.integer(); left > 0; --left) {
    const Ints slots = tapes.slots();
    slots.empty() ? kernel.EmplaceBackInput(paddle::Tensor()) : kernel.EmplaceBackInputs(gathered(tensors, slots));
  }
  for (int64_t left = tapes.integer(); left > 0; --left) kernel.EmplaceBackAttr(tapes.attribute());
  for (const int64_t slot : tapes.slots()) {
    kernel.EmplaceBackOutput(paddle::Tensor(tensors.at(slot) = paddle::Tensor(std::make_shared<phi::DenseTensor>())));
  }
  for (paddle::Tensor& output : *kernel.AllMutableOutput()) kernel.AllMutablePlainOutput()->push_back(&output);
  paddle::OpMetaInfoHelper::GetKernelFn(op->second.front())(&kernel);
  for (const int64_t slot : tapes.slots()) tensors.at(slot).reset();
}

void subgraph(Kernel* kernel) {
  Tapes tapes(kernel->Attrs());
  const Ints results = tapes.slots();
  Tensors tensors = *kernel->AllMutableInput();
  tensors.resize(tapes.integer());
  for (int64_t left = tapes.integer(); left > 0; --left) run_step(tapes, tensors);
  for (size_t i = 0; i < results.size(); ++i)
    paddle::AssignTensorImpl(tensors.at(results[i]), kernel->MutableOutputAt(i));
}

// As Paddle's, where 0 keeps an extent and -1 takes the rest. The result shares its input's memory.
void reshape(Kernel* kernel) {
  const paddle::Tensor& x = kernel->InputAt(0);
  kernel->ValidateAndAssignOutputs({paddle::experimental::reshape(x, kernel->AttrAt<Ints>(0))});
}

const bool registered_subgraph = [] {
  register_op("reshape", {"x"}, {"shape: std::vector<int64_t>"}, reshape);
  std::vector<std::string> results;
  for (size_t i = 0; i < kMostSubgraphResults; ++i) results.push_back("result_" + std::to_string(i));
  // The kernel gives the results their shapes and dtypes.
  paddle::OpMetaInfoBuilder("lightop_subgraph", 0)
      .Inputs({paddle::Vec("inputs")})
      .Outputs(std::move(results))
      .Attrs({"integers: std::vector<int64_t>", "reals: std::vector<float>", "texts: std::vector<std::string>"})
      .SetKernelFn(subgraph)
      .SetInferShapeFn([](auto&, auto&, auto&) { return std::vector(kMostSubgraphResults, Ints{0}); })
      .SetInferDtypeFn([](auto&, auto&, auto&) { return std::vector(kMostSubgraphResults, DataType::FLOAT32); });
  return true;
}();

}  // namespace
}  // namespace lightop::pass_ops
