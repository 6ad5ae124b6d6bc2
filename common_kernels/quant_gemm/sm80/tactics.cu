// The rule that picks a tiling: an estimate of the busiest multiprocessor's cycles.
#include <cmath>
#include <vector>

#include "quant_gemm/sm80/tactics.h"

namespace lightop::quant_gemm::gpu {
namespace {

struct Tactic {
  const char* name;
  Tiling tiling;
  int step_cycles[5];  // as measured on an H100, for the forms in step_cycles()
};

constexpr Tactic kTactics[] = {
    {"wgmma_16", {16, true}, {280, 450, 500, 600, 300}},        {"wgmma_32", {32, true}, {310, 500, 600, 700, 350}},
    {"wgmma_64", {64, true}, {400, 550, 750, 950, 480}},        {"wgmma_128", {128, true}, {640, 750, 1150, 1350, 750}},
    {"wgmma_256", {256, true}, {1100, 1200, 1950, 2300, 1350}}, {"mma_16", {16, false}, {1200, 1300, 1300, 1500, 1500}},
    {"mma_64", {64, false}, {1500, 1700, 1900, 2800, 2800}},    {"mma_128", {128, false}, {1900, 2300}},
};

int step_cycles(const Tactic& tactic, Form form) {
  const int column = form == Form::kFp8 ? 4 : has_nibbles(form) ? std::min(static_cast<int>(form), 3) : 0;
  return tactic.step_cycles[column];
}

bool suits_copy_engine(const ByteRows& rows) { return is_aligned(rows.data, 16) && rows.pitch % 16 == 0; }

bool can_run(const Tactic& tactic, const Product& p, bool device_has_warpgroups) {
  const Tiling& tiling = tactic.tiling;
  if (p.form == Form::kW8A8 && p.row_bytes > kMostExactDepth)
    return !tiling.by_warpgroups && tiling.rows == kFewestBandRows;
  if (rounds_weights(p.form, tiling.rows) && !p.may_round_weights) return false;
  const bool suits_warpgroups =
      device_has_warpgroups && p.steps > 0 && suits_copy_engine(p.rows) && suits_copy_engine(p.weights);
  return has_kernel(p.form, tiling) && (suits_warpgroups || !tiling.by_warpgroups);
}

// Routing is taken to be random, so an expert's rows vary by their square root. A narrow band counts as half.
double expected_bands(const Product& p, int band_rows) {
  if (expert_count(p) <= 1) return ceil_div(p.row_count, band_rows);
  const double active = std::min(p.row_count, expert_count(p)), mean = p.row_count / active, spread = std::sqrt(mean);
  auto bands_for = [&](double rows) {
    const double whole = std::ceil(rows / band_rows) - 1;
    return whole + (whole > 0 && band_rows > kFewestBandRows && rows - whole * band_rows <= band_rows / 4 ? 0.5 : 1);
  };
  return active * (bands_for(mean - spread / 2) + bands_for(mean + spread)) / 2;
}

double reading_cycles(const Product& p, const DeviceInfo& device) {
  constexpr double kBytesPerCycle = 13;
  const double expert_bytes = static_cast<double>(p.columns()) * kTileChannels * (p.steps / p.terms) * kStepDepth /
                              (has_nibbles(p.form) ? 2 : 1);
  return std::min(expert_count(p), p.row_count) * expert_bytes / (kBytesPerCycle * device.multiprocessors);
}

double estimated_cycles(const Tactic& tactic, const Product& p, int splits, const DeviceInfo& device) {
  constexpr double kFinishingCyclesPerRow = 10, kSplitCycles = 2500, kSplitCyclesPerRow = 8;
  // One small block alone waits on its own expanding. Split bands do not read their weights in step. And multiplying
  // is not quite free while the weights are being read.
  constexpr double kLoneSlowness = 1.4, kRereadingSlowness = 1.25, kExposedShare = 0.25;
  const int rows = tactic.tiling.rows;
  const double bands = expected_bands(p, rows);
  const double rounds =
      std::ceil(bands * p.columns() / (splits > 1 ? device.resident_clusters[splits] : device.multiprocessors));
  const bool is_alone = has_nibbles(p.form) && warpgroup_blocks(p.form, rows) > rounds;
  const double multiplying =
      rounds * ceil_div(p.steps, splits) * step_cycles(tactic, p.form) * (is_alone ? kLoneSlowness : 1);
  const double reading = reading_cycles(p, device) * (splits > 1 && bands > expert_count(p) ? kRereadingSlowness : 1);
  return std::max(multiplying, reading) + kExposedShare * std::min(multiplying, reading) +
         rounds * rows * kFinishingCyclesPerRow + (splits > 1 ? kSplitCycles + kSplitCyclesPerRow * rows * splits : 0);
}

struct Plan {
  const Tactic* tactic = nullptr;
  int splits = 1;
  double cycles = INFINITY;
};

// A split tile's blocks take no other tile, so all should be resident at once.
Plan in_one_launch(const Tactic& tactic, const Product& p, const DeviceInfo& device) {
  const int rows = tactic.tiling.rows;
  Plan best{&tactic, 1, estimated_cycles(tactic, p, 1, device)};
  if (!tactic.tiling.by_warpgroups || rows > kMostSplitRows) return best;
  const int64_t tiles = std::max<int64_t>(most_bands(p.row_count, expert_count(p), rows), 1) * p.columns();
  for (int splits = 2; splits <= std::min(kMaxClusterSize, p.steps); splits *= 2) {
    if (tiles > warpgroup_blocks(p.form, rows) * device.resident_clusters[splits]) break;
    const double cycles = estimated_cycles(tactic, p, splits, device);
    if (cycles < best.cycles) best = {&tactic, splits, cycles};
  }
  return best;
}

Product columns_before(Product p, int column) { return p.channels = column * kTileChannels, p; }
Product columns_from(Product p, int column) { return p.first_column = column, p; }

// A last round of a few tiles would take as long as a full one. So a dense product may leave its last columns to a
// second launch, whose smaller or split tiles spread over the whole device.
struct Schedule {
  double cycles() const { return tail.tactic ? head.cycles + kSecondLaunchCycles + tail.cycles : head.cycles; }

  static constexpr double kSecondLaunchCycles = 4000;
  Plan head, tail;
  int tail_column = 0;
};

Schedule schedule_of(const Tactic& tactic, const Product& p, const DeviceInfo& device) {
  const Schedule whole{in_one_launch(tactic, p, device), {}};
  // Where two blocks share a multiprocessor, the last tiles have one to themselves and are soon over.
  if (!tactic.tiling.by_warpgroups || warpgroup_blocks(p.form, tactic.tiling.rows) > 1) return whole;
  if (expert_count(p) > 1 || p.panels || p.row_count == 0) return whole;
  const int64_t bands = ceil_div(p.row_count, tactic.tiling.rows), tiles = bands * p.columns();
  const int column = (tiles - tiles % device.multiprocessors) / bands;
  if (column == 0 || column == p.columns()) return whole;
  Schedule parted{in_one_launch(tactic, columns_before(p, column), device), {}, column};
  for (const Tactic& other : kTactics) {
    if (!other.tiling.by_warpgroups || !can_run(other, p, true)) continue;
    const Plan tail = in_one_launch(other, columns_from(p, column), device);
    if (tail.cycles < parted.tail.cycles) parted.tail = tail;
  }
  return parted.cycles() < whole.cycles() ? parted : whole;
}

void enqueue_plan(const Product& p, const Plan& plan, const Launch& launch) {
  require_product_extents({int64_t{p.bands} * p.columns()});
  const Tiling tiling = plan.tactic->tiling;
  if (!tiling.by_warpgroups) return enqueue_warp_tiles(p, tiling.rows, launch);
  with_form(p.form,
            [&](auto form) { enqueue_warpgroup_tiles<decltype(form)::value>(p, tiling.rows, plan.splits, launch); });
}

}  // namespace

Tiling choose_tiling(std::initializer_list<const Product*> products, const Launch& launch) {
  const DeviceInfo& device = device_of(launch);
  const bool device_has_warpgroups = has_warpgroups(launch);
  std::vector<std::pair<double, const Tactic*>> ranked;
  for (const Tactic& tactic : kTactics) {
    double cycles = 0;
    for (const Product* p : products)
      cycles += can_run(tactic, *p, device_has_warpgroups) ? schedule_of(tactic, *p, device).cycles() : INFINITY;
    if (cycles < INFINITY) ranked.emplace_back(cycles, &tactic);
  }
  std::sort(ranked.begin(), ranked.end());
  if (!tuning::has_a_say()) return ranked[0].second->tiling;
  std::vector<const char*> names;
  for (const auto& each : ranked) names.push_back(each.second->name);
  return ranked[tactic_on_trial(names, **products.begin(), launch)].second->tiling;
}

void enqueue_product(const Product& p, Tiling tiling, const Launch& launch) {
  if (p.bands == 0) return;
  const Tactic& tactic = *std::find_if(std::begin(kTactics), std::end(kTactics), [&](const Tactic& each) {
    return each.tiling.rows == tiling.rows && each.tiling.by_warpgroups == tiling.by_warpgroups;
  });
  const Schedule schedule = schedule_of(tactic, p, device_of(launch));
  if (!schedule.tail.tactic) return enqueue_plan(p, schedule.head, launch);
  enqueue_plan(columns_before(p, schedule.tail_column), schedule.head, launch);
  Product tail = columns_from(p, schedule.tail_column);
  tail.bands = ceil_div(p.row_count, schedule.tail.tactic->tiling.rows);
  enqueue_plan(tail, schedule.tail, launch);
}

}  // namespace lightop::quant_gemm::gpu
