// How the op lightop_subgraph holds a run of lightop's ops. Saved optimised models have this form.
//
// Tensors live in numbered slots, of which the first are the subgraph's inputs. The op's attributes are three tapes, of
// integers, reals and texts, which are read side by side. A list is its length and then its elements. In order:
//
//   the list of slots that are the results, the number of slots, and the number of steps; and for each step
//     its op's name;
//     a list with, for each of its inputs, a list of slots. That is empty for an absent input;
//     a list with, for each of its attributes, a StoredType and the value;
//     the list of slots for its results;
//     the list of slots that no later step reads.
#pragma once

#include <cstddef>

namespace lightop {

// A custom op cannot give a list of tensors. So this one has that many outputs, and leaves the spare ones unset.
constexpr size_t kMostSubgraphResults = 8;

enum class StoredType { kBool, kInt, kInt64, kFloat, kText, kIntList, kInt64List, kFloatList };

}  // namespace lightop
