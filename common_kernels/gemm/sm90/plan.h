// What the host decides for a launch of the Hopper kernel: how each product is read, and who computes which tile.
#pragma once

#include <cuda.h>

#include <cmath>

#include "gemm/gpu/gemm.cuh"

namespace lightop::gemm::gpu {

// Operands move in panels of 64 rows of 128 bytes, whichever of their axes is dense. A step is one panel deep.
constexpr int kPanel = 64, kPanelBytes = kPanel * 128;
constexpr int kMostPanels = 4, kTileRows = 2 * kPanel, kTileColumns = kMostPanels * kPanel;
static_assert(kTileColumns == kStripColumns);

// A last wave of tiles that would leave many clusters idle is cut along the depth instead (stream-K). Each of its tiles
// has an owner, which takes the first steps. The helpers share all the other steps evenly, and hand their sums to the
// owners, who add them in a fixed order. Owners stay in step with each other, so their operands are shared in L2.
struct Tail {
  int tiles = 0, helpers = 0;
  int helped_steps = 0;  // of each tile
  int helper_steps = 0;  // for each helper
};

// A product's part of a launch.
struct Share {
  int clusters;
  int panels;  // across each tile. With three, widths such as 768 and 1,152 fill their tiles or their waves better
  Tail tail;
};

struct TermMaps {
  CUtensorMap a, b;
};

struct Plan {
  int first_term;  // among the launch's maps. A paired B is that of a second term
  MatrixView gathered, result, biases[2];
  Groups groups;
  int rows, columns;
  int steps, later_terms[Product::kMostTerms - 1];  // the steps at which those begin
  bool a_is_mn_major, b_is_mn_major, is_paired, accumulates;

  // A cluster's tile has kTileRows for each of its blocks.
  Share share;
  int first_cluster, tiles_down, tiles_across;
  int band_tiles;  // tiles go down a band of this many before they go across, so that a wave is about square
};

template <int kMost>
struct Plans {
  TermMaps terms[kMost == 1 ? Product::kMostTerms : kMostLaunchedTerms];
  Plan items[kMost];
  int count, cluster_size;
  LaunchExtras extras;

  int blocks() const { return (items[count - 1].first_cluster + items[count - 1].share.clusters) * cluster_size; }
};

// Products that share a launch each get their own clusters.
struct Schedule {
  // Only a plain product's tiles may be narrow, since an epilogue counts on whole strips.
  Schedule(const Product* products, int count, bool are_plain, const DeviceInfo& device);

  bool has_tail() const {
    return std::any_of(shares, shares + kMostProducts, [](const Share& share) { return share.tail.tiles > 0; });
  }

  int cluster_size = 1;
  Share shares[kMostProducts] = {};
  double time = INFINITY;  // in steps
};

Plan plan_of(const Product& product, const Schedule& schedule, int index);
// Returns how many it has written.
int write_maps(const Product& product, TermMaps* maps);

template <int kMost>
Plans<kMost> plans_of(const Product* products, int count, const Schedule& schedule, const LaunchExtras& extras) {
  Plans<kMost> plans;
  static_assert(sizeof(plans) <= 4 << 10, "before CUDA 12.1 a kernel's arguments take no more");
  for (int i = 0, terms = 0; i < count; ++i) {
    plans.items[i] = plan_of(products[i], schedule, i), plans.items[i].first_term = terms;
    terms += write_maps(products[i], plans.terms + terms);
  }
  plans.count = count, plans.cluster_size = schedule.cluster_size, plans.extras = extras;
  return plans;
}

}  // namespace lightop::gemm::gpu
