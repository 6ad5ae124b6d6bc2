#include "gemm/sm90/plan.h"

#include "gpu/sm90/tensor_map.h"

namespace lightop::gemm::gpu {
namespace {

// Costs, in steps of a whole tile.
constexpr double kTileCost = 0.6, kGivingCost = 5, kTakingCost = 2, kLaunchCost = 5;
// A step of three panels; the greater traffic without multicast; and that of products which compete for L2.
constexpr double kNarrowFactor = 0.79, kUnclusteredFactor = 1.04, kSharedLaunchFactor = 1.03;

int steps_of(const Term& term) { return term.a ? ceil_div(term.a.columns, kPanel) : 0; }
int steps_of(const Product& p) {
  int steps = 0;
  for (const Term& term : p.terms) steps += steps_of(term);
  return steps;
}
int64_t tiles_across(const Product& p, int panels) {
  return ceil_div(p.columns() * (p.paired_b ? 2 : 1), panels * kPanel);
}
int64_t tiles_down(const Product& p, int cluster_size) { return ceil_div(p.rows(), kTileRows * cluster_size); }

// The steps of all a product's tiles. Groups are taken to end half way through a tile.
double steps_in_all(const Product& p, int cluster_size, int panels) {
  const double across = tiles_across(p, panels), down = tiles_down(p, cluster_size), groups = p.groups.count;
  if (p.groups.axis == Groups::kDepth)
    return across * down * (p.groups.positions / kPanel + groups * (kTileCost + 0.5));
  return across * (down + (p.groups.axis == Groups::kRows ? groups / 2 : 0)) * (steps_of(p) + kTileCost);
}

// The time of a last wave of `tiles`, and the best way to cut it.
double choose_tail(int tiles, int steps, int clusters, Tail& best) {
  double least = steps;
  for (const int helpers_each : {1, 2, 3, 4, 6, 8, 12}) {
    const int helpers = std::min(tiles * helpers_each, clusters - tiles);
    const int straddles = helpers % tiles != 0 && tiles % helpers != 0;
    const int given = ceil_div(tiles, helpers) + straddles, taken = ceil_div(helpers, tiles) + straddles;
    const int helped_steps = (steps - given * kGivingCost) * helpers / (helpers + tiles);
    const double time = steps - helped_steps + taken * kTakingCost;
    if (helped_steps > 0 && time < least) {
      const int64_t all = int64_t{tiles} * helped_steps, each = ceil_div(all, helpers);
      least = time, best = {tiles, static_cast<int>(ceil_div(all, each)), helped_steps, static_cast<int>(each)};
    }
    if (helpers == clusters - tiles) break;
  }
  return least;
}

// Chooses the rest of a share, given its clusters. Returns its time.
double choose_tiles(const Product& p, int cluster_size, bool is_plain, Share& best) {
  const int clusters = best.clusters;
  double least = INFINITY;
  for (int panels = kMostPanels; panels >= kMostPanels - is_plain; --panels) {
    Share share{clusters, panels};
    const int64_t tiles = tiles_down(p, cluster_size) * tiles_across(p, panels);
    double time =
        p.groups.axis ? steps_in_all(p, cluster_size, panels) / clusters : tiles / clusters * (steps_of(p) + kTileCost);
    if (!p.groups.axis && tiles % clusters)
      time += choose_tail(tiles % clusters, steps_of(p), clusters, share.tail) + kTileCost;
    time *= panels < kMostPanels ? kNarrowFactor : 1;
    if (time < least) least = time, best = share;
  }
  return least;
}

// Each gets its part rounded down, and the rest go to those that have the most to do.
void deal_clusters(const Product* products, int count, int cluster_size, int clusters, Share* shares) {
  double works[kMostProducts], total = 0;
  for (int i = 0; i < count; ++i) {
    total += works[i] = double(tiles_down(products[i], cluster_size)) * products[i].columns() * steps_of(products[i]);
  }
  int left = clusters;
  for (int i = 0; i < count; ++i)
    left -= shares[i].clusters = 1 + static_cast<int>((clusters - count) * works[i] / total);
  for (auto load = [&](int i) { return works[i] / shares[i].clusters; }; left > 0; --left) {
    int busiest = 0;
    for (int i = 1; i < count; ++i) busiest = load(i) > load(busiest) ? i : busiest;
    ++shares[busiest].clusters;
  }
}

bool is_mn_major(const MatrixView& operand) { return !has_aligned_rows(operand); }

// TMA moves whole panels, with zeros for what lies outside the tensor.
CUtensorMap panel_map(const MatrixView& operand, const Groups& groups) {
  const MatrixView stored = is_mn_major(operand) ? operand.transposed() : operand;
  const int64_t row_bytes = 2 * stored.row_stride;
  const MapAxis inner{stored.columns, 2, kPanel};
  constexpr auto kType = CU_TENSOR_MAP_DATA_TYPE_UINT16;
  if (groups.axis == Groups::kDepth) {
    // The z-th window is the panel's worth of rows that end at row z. A panel that begins part way into a window runs
    // out of bounds at the group's end, and so never reads the next group's rows.
    return tiled_map(stored.data - kPanel * row_bytes, kType, CU_TENSOR_MAP_SWIZZLE_128B,
                     {inner, {kPanel, row_bytes, kPanel}, {stored.rows + 1, row_bytes, 1}});
  }
  const MapAxis stack{stored.groups, stored.groups > 1 ? 2 * stored.group_stride : row_bytes, 1};
  return tiled_map(stored.data, kType, CU_TENSOR_MAP_SWIZZLE_128B, {inner, {stored.rows, row_bytes, kPanel}, stack});
}

}  // namespace

Schedule::Schedule(const Product* products, int count, bool are_plain, const DeviceInfo& device) {
  for (const int size : {1, 2}) {
    if (device.resident_clusters[size] < count) continue;
    Share dealt[kMostProducts] = {};
    deal_clusters(products, count, size, device.resident_clusters[size], dealt);
    double longest = 0;
    for (int i = 0; i < count; ++i) longest = std::max(longest, choose_tiles(products[i], size, are_plain, dealt[i]));
    longest = longest * (size == 1 ? kUnclusteredFactor : 1) * (count > 1 ? kSharedLaunchFactor : 1) + kLaunchCost;
    if (longest < time) time = longest, cluster_size = size, std::copy_n(dealt, count, shares);
    // Lone blocks draw tickets for their tiles, which evens out groups of any sizes.
    if (products[0].groups.axis) return;
  }
}

int write_maps(const Product& product, TermMaps* maps) {
  int count = 0;
  for (const Term& term : product.terms) {
    if (!term.a) break;
    if (!product.groups.gathers) maps[count].a = panel_map(term.a, product.groups);
    maps[count++].b = panel_map(term.b, product.groups);
  }
  if (product.paired_b) maps[count++].b = panel_map(product.paired_b, product.groups);
  return count;
}

Plan plan_of(const Product& product, const Schedule& schedule, int index) {
  const Term& first = product.terms[0];
  const Groups& groups = product.groups;
  Plan plan{};
  plan.a_is_mn_major = is_mn_major(first.a), plan.b_is_mn_major = is_mn_major(first.b);
  plan.is_paired = static_cast<bool>(product.paired_b), plan.accumulates = product.accumulates;
  if (groups.gathers) plan.gathered = plan.a_is_mn_major ? first.a.transposed() : first.a;
  plan.result = product.result, plan.biases[0] = product.bias, plan.biases[1] = product.paired_bias;
  plan.groups = groups, plan.rows = product.rows(), plan.columns = product.columns();
  for (int i = 0; i < Product::kMostTerms; ++i) {
    if (i > 0) plan.later_terms[i - 1] = product.terms[i].a ? plan.steps : INT32_MAX;
    plan.steps += steps_of(product.terms[i]);
  }

  for (int i = 0; i < index; ++i) plan.first_cluster += schedule.shares[i].clusters;
  plan.share = schedule.shares[index];
  plan.tiles_down = tiles_down(product, schedule.cluster_size),
  plan.tiles_across = tiles_across(product, plan.share.panels);
  plan.band_tiles = std::lround(std::sqrt(2.0 * plan.share.clusters / schedule.cluster_size));
  return plan;
}

bool fits_warpgroups(const Product& p, Dtype dtype) {
  const Term& first = p.terms[0];
  auto is_readable = [&](const MatrixView& operand, const MatrixView& like) {
    if (!operand) return true;
    const auto [shortest, longest] = std::minmax({operand.rows, operand.columns, operand.groups});
    const bool fits = shortest > 0 && longest <= kLongestAxis;
    const bool has_panels = has_aligned_rows(is_mn_major(like) ? operand.transposed() : operand);
    return operand.dtype == dtype && is_aligned(operand.data, 16) && fits && has_panels &&
           is_mn_major(operand) == is_mn_major(like);
  };
  for (const Term& term : p.terms) {
    if (!is_readable(term.a, first.a) || !is_readable(term.b, first.b)) return false;
  }
  if (!is_readable(p.paired_b, first.b)) return false;
  // Positions are rows in memory.
  if (p.groups.axis == Groups::kDepth && !(is_mn_major(first.a) && is_mn_major(first.b))) return false;
  if (p.groups.axis == Groups::kRows && p.groups.gathers && is_mn_major(first.a)) return false;
  if (p.groups.gathers && (is_mn_major(first.a) ? first.a.rows : first.a.columns) % kChunk != 0) return false;
  if (!p.result && is_mn_major(first.a)) return false;  // the kernels with epilogues have no code for it
  const bool is_writable = !p.result || p.result.row_stride == 1 || p.result.column_stride == 1;
  const double tiles =
      (double(tiles_down(p, 1)) + 1) * tiles_across(p, 3) * (p.groups.axis == Groups::kDepth ? p.groups.count : 1);
  return is_writable && p.rows() > 0 && p.rows() <= kLongestAxis &&
         tiles + double(p.groups.count) * tiles_across(p, 3) <= kLongestAxis;
}

}  // namespace lightop::gemm::gpu
