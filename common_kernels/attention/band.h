// Which keys a query sees, before any boolean mask: a band of diagonals in one sample's scores.
//
// The last query lines up with the last key. Causality cuts off the diagonals above that one, and a window those that
// are too far from it on either side. Both edges only move right from one query to the next, so the keys that a tile of
// queries sees are [first_key(its first), end_key(its last)), and those that all of it sees are
// [first_key(its last), end_key(its first)). The same holds for a tile of keys.
#pragma once

#include "runtime/portable.h"

namespace lightop::attention {

// Queries and keys count from the sample's first. They may lie past its last, as in a ragged tile.
template <class Int>
struct BandOf {
  BandOf() = default;
  // A window of 0 is none.
  LIGHTOP_HOST_DEVICE BandOf(Int queries, Int keys, bool causal, Int window)
      : queries(queries),
        keys(keys),
        lowest(window > 0 && window < keys ? keys - queries - window + 1 : -queries),
        highest(causal                           ? keys - queries
                : window > 0 && window < queries ? keys - queries + window - 1
                                                 : keys) {}

  LIGHTOP_HOST_DEVICE Int first_key(Int query) const { return clamped(query + lowest, keys); }
  LIGHTOP_HOST_DEVICE Int end_key(Int query) const { return clamped(query + highest + 1, keys); }
  LIGHTOP_HOST_DEVICE Int first_query(Int key) const { return clamped(key - highest, queries); }
  LIGHTOP_HOST_DEVICE Int end_query(Int key) const { return clamped(key - lowest + 1, queries); }

  LIGHTOP_HOST_DEVICE bool sees(Int query, Int key) const { return key >= first_key(query) && key < end_key(query); }

  Int queries, keys;
  Int lowest, highest;  // values of key - query

 private:
  LIGHTOP_HOST_DEVICE static Int clamped(Int index, Int end) { return index < 0 ? 0 : index < end ? index : end; }
};

using Band = BandOf<int>;

}  // namespace lightop::attention
