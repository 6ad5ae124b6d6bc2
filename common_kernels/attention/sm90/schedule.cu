#include "attention/sm90/schedule.h"

#include "gpu/launch.cuh"

namespace lightop::attention::hopper {
namespace {

using lightop::gpu::device_of;

// A relative bias and dropout are made for a warp's rows together, which must then be one head's.
bool packs_heads(Pass pass, const AttentionPlan& plan) {
  return pass == Pass::kForward && plan.group > 1 && plan.queries <= kPanel && !plan.relative_bias &&
         !plan.dropout.active;
}

bool has_uneven_tasks(const AttentionPlan& plan) {
  return (plan.causal && plan.queries > kPanel) || plan.key_lengths || plan.is_varlen() || plan.masked_out;
}

// Narrow heads are bound by their exponentials, which a third warpgroup keeps going. Its taller tiles waste more.
int forward_warpgroups(const Form& form, const AttentionPlan& plan, int multiprocessors) {
  if (form.changes_scores) return form.warpgroups;
  const int64_t rows = packs_heads(form.pass, plan) ? next_power_of_two(plan.queries) * plan.group : plan.queries;
  if (rows <= kPanel) return 1;
  if (form.depth > kPanel || plan.queries <= kPanel) return 2;
  auto cost = [&](int warpgroups, double of_row) {
    const int height = warpgroups * kPanel;
    const int64_t tasks = plan.batch * plan.heads * ceil_div(plan.queries, height);
    const int64_t seen = plan.window ? plan.window * (plan.causal ? 1 : 2) : plan.causal ? plan.keys / 2 : plan.keys;
    const int64_t columns = seen + (plan.causal || plan.window ? height : 0);
    // Three warpgroups' short tile comes first, and so costs little in a long causal call.
    const bool spares_rows = warpgroups == 3 && plan.causal && !plan.window && plan.queries >= 4 * height;
    const double filled = spares_rows ? double(plan.queries) / round_up(plan.queries, height) : 1;
    return of_row * height * columns *
           (has_uneven_tasks(plan) ? filled * tasks + multiprocessors / 2 : round_up(tasks, multiprocessors));
  };
  return cost(3, 0.87) < cost(2, 1) ? 3 : 2;
}

// Times are in steps. Splitting fills the card, at the price of writing float32 parts and merging them.
int parts_of(const Form& form, const AttentionPlan& plan, int64_t tiles, int rows, int teams) {
  if (form.pass == Pass::kQueryGradient) return 1;
  constexpr double kMerge = 2, kStoredInAStep = 8192;
  const bool is_key_side = form.is_key_side(), is_uneven = has_uneven_tasks(plan);
  int64_t columns = is_key_side ? plan.queries : plan.keys;
  if (plan.window) columns = std::min(columns, plan.window * (plan.causal ? 1 : 2) + form.rows());
  const int64_t column_tiles = ceil_div(columns, form.columns());
  const double storing = rows * (form.value_depth() + (is_key_side ? form.depth : 0)) / kStoredInAStep;
  // Teams share a multiprocessor, and decoding shares the memory's bandwidth, so each is faster while others idle.
  const double speed_alone = form.teams() > 1 || (form.warpgroups == 1 && !is_key_side) ? 1.4 : 1;
  auto time = [&](int parts) {
    const double longest = ceil_div(column_tiles, parts) * (is_key_side ? plan.group : 1);
    const double extra = 1 + (parts > 1 ? storing : 0), each = tiles * parts / static_cast<double>(teams);
    const double all = is_uneven
                           ? std::max((longest + extra) / speed_alone, each * (0.6 * longest + extra) + 0.2 * longest)
                           : (longest + extra) * std::max(std::ceil(each) / speed_alone, each);
    return all + (parts > 1 ? kMerge : 0);
  };
  int best = 1;
  const int64_t most = std::min({column_tiles, int64_t{kMostParts}, ceil_div(int64_t{8} * teams, tiles)});
  for (int parts = 2; parts <= most; ++parts) best = time(parts) < time(best) ? parts : best;
  return best;
}

// Tasks that are all as long need no sections. A section has enough to even out by itself, even if L2 is then too
// small.
int64_t series_in_section(const Form& form, const AttentionPlan& plan, const Schedule& schedule, int64_t series,
                          int teams) {
  if (plan.is_varlen()) return series;
  if ((!plan.causal || plan.window) && !plan.masked_out) return 1;
  constexpr int64_t kCachedBytes = 16 << 20;
  const int64_t columns = form.is_key_side() ? plan.queries * plan.group : plan.keys;
  const int64_t sharing = schedule.series_per_group.value;
  const int64_t cached = kCachedBytes / (2 * columns * (plan.depth + plan.value_depth)) * sharing;
  return std::min(series, round_up(std::max<int64_t>(cached, ceil_div(2 * teams, schedule.tiles)), sharing));
}

}  // namespace

Form form_of(Pass pass, const AttentionPlan& plan, const Launch& launch) {
  // The plain kernels take a row's peak before they scale it.
  const bool changes_scores =
      plan.bias || plan.relative_bias || plan.softcap != 0 || plan.dropout.active || plan.scale <= 0;
  int depth = round_up(std::max(plan.depth, plan.value_depth), kPanel);
  if (depth == 192 && (changes_scores || plan.value_depth > 128)) depth = kMostDepth;
  Form form{pass, changes_scores, depth, usual_warpgroups(pass, changes_scores, depth)};
  if (pass == Pass::kForward) form.warpgroups = forward_warpgroups(form, plan, device_of(launch).multiprocessors);
  return form;
}

Schedule schedule_of(const Form& form, const AttentionPlan& plan, bool is_fixed, Launch& launch) {
  constexpr int kUnpackedRowBits = 8;  // more than any tile needs
  const int teams = form.teams() * device_of(launch).multiprocessors;
  const bool is_key_side = form.is_key_side(), packs = packs_heads(form.pass, plan);
  const int rows_per_head = packs ? next_power_of_two(plan.queries) : form.rows();

  Schedule schedule{};
  schedule.rows_per_head = ShortDivisor(rows_per_head);
  schedule.row_bits = packs ? __builtin_ctz(rows_per_head) : kUnpackedRowBits;
  schedule.heads_per_tile = form.rows() / rows_per_head;
  schedule.group = ShortDivisor(plan.group);
  schedule.series_per_group = ShortDivisor(is_key_side ? 1 : ceil_div(plan.group, schedule.heads_per_tile));
  const int64_t tokens = is_key_side ? plan.key_tokens : plan.query_tokens;
  schedule.tiles = plan.is_varlen() ? tokens / rows_per_head + plan.batch : ceil_div(tokens, rows_per_head);

  const int64_t samples = plan.is_varlen() ? 1 : plan.batch,
                per_sample = plan.kv_heads * schedule.series_per_group.value;
  const int64_t series = samples * per_sample, tiles = series * schedule.tiles;
  const int rows = std::min<int64_t>(form.rows(), packs ? plan.group * plan.queries : tokens);
  schedule.parts = ShortDivisor(parts_of(form, plan, tiles, rows, teams));
  schedule.tasks = tiles * schedule.parts.value;
  schedule.is_head_major = is_fixed || (plan.bias.head_bytes && plan.bias.row_bytes && !plan.bias.batch_bytes);
  schedule.minor = ShortDivisor(schedule.is_head_major ? samples : per_sample);

  const int64_t in_section = is_fixed ? 1 : series_in_section(form, plan, schedule, series, teams);
  schedule.section_series = ShortDivisor(in_section);
  schedule.section_tiles = ShortDivisor(in_section * schedule.tiles);
  schedule.last_section = series / in_section - 1;
  schedule.last_section_series = ShortDivisor(in_section + series % in_section);

  const bool has_short_tile = form.warpgroups == 3 && round_up(tokens, kPanel) % form.rows() != 0;
  if (is_fixed) {
    schedule.run = ceil_div(schedule.tasks, teams);
  } else if ((has_uneven_tasks(plan) || plan.window || has_short_tile) && schedule.tasks > teams) {
    schedule.claimed = launch.take<int>(1);
  }
  return schedule;
}

}  // namespace lightop::attention::hopper
