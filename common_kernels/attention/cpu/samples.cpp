// Checks a call's lengths and starts, and finds the tiles that need no work.
#include "attention/cpu/samples.h"

#include <cstring>

#include "runtime/error.h"

namespace lightop::attention::LIGHTOP_ISA {
namespace {

void check_lengths(const AttentionProblem& problem) {
  for (int64_t sample = 0; sample < problem.batch; ++sample) {
    if (problem.span<int64_t>(sample).is_valid()) continue;
    fail(LIGHTOP_INVALID_VALUE, "key_lengths must be between 0 and ", problem.keys, ", got ",
         problem.key_lengths[sample], " for sample ", sample);
  }
}

void check_starts(const char* name, const Int32s& starts, int64_t samples, int64_t longest, int64_t tokens) {
  for (int64_t sample = 0; sample < samples; ++sample) {
    const int64_t first = starts[sample], end = starts[sample + 1];
    if (first < 0 || first > end || end > tokens) {
      fail(LIGHTOP_INVALID_VALUE, name, "_starts must be in order and between 0 and ", tokens, ", got ", first,
           " and then ", end);
    }
    if (end - first > longest) {
      fail(LIGHTOP_INVALID_VALUE, "max_", name, " must be at least ", end - first, ", the length of sample ", sample,
           ", got ", longest);
    }
  }
}

void zero_stray_tokens(const TokenResult& result, int64_t samples) {
  if (!result.rows || result.heads == 0 || result.width == 0) return;
  const auto [first, end] = result.covered(samples, true);
  for (const Range stray : {Range{0, first}, Range{end, result.tokens - end}}) {
    for (int64_t token = stray.first; token < stray.end(); ++token) {
      for (int64_t head = 0; head < result.heads; ++head) {
        std::memset(result.rows.address(0, head, token), 0, result.width * float_bytes(result.rows.dtype));
      }
    }
  }
}

bool is_masked_out(const HeadRows& mask, const Block& block) {
  const int64_t rows = mask.row_bytes ? block.queries.count : 1;
  for (int64_t row = 0; row < rows; ++row) {
    const char* flags = mask.address(block.sample.index, block.head, block.queries.first + row, block.keys.first);
    if (mask.column_bytes == 1) {
      if (std::memchr(flags, 0, block.keys.count)) return false;
      continue;
    }
    for (int64_t key = 0; key < block.keys.count; ++key) {
      if (!flags[key * mask.column_bytes]) return false;
    }
  }
  return true;
}

}  // namespace

bool is_hidden(const AttentionProblem& problem, const Block& block) {
  const BandOf<int64_t>& band = block.sample.band;
  const int64_t first = std::max(block.keys.first, band.first_key(block.queries.first));
  const int64_t end = std::min(block.keys.end(), band.end_key(block.queries.end() - 1));
  return first >= end || (problem.masked_out && is_masked_out(problem.masked_out, block));
}

void prepare_samples(const AttentionProblem& problem, const TokenResults& results) {
  if (problem.key_lengths) check_lengths(problem);
  if (!problem.is_varlen()) return;
  check_starts("q", problem.query_starts, problem.batch, problem.queries, problem.query_tokens);
  check_starts("k", problem.key_starts, problem.batch, problem.keys, problem.key_tokens);
  for (int64_t sample = 0; sample < problem.batch; ++sample) problem.spans[sample] = problem.span_from_starts(sample);
  for (const TokenResult& result : results.each) zero_stray_tokens(result, problem.batch);
}

}  // namespace lightop::attention::LIGHTOP_ISA
