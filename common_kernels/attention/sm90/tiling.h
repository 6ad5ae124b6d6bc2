// How Hopper's attention kernels cut up the scores, and their shared memory.
//
// Every kernel is persistent, and works through tasks. A task keeps a tile of rows resident, 64 to each consumer
// warpgroup, while in each of its steps a tile of columns streams past through two rings:
//
//   pass         rows      resident     first      second    sums
//   forward      queries   q            k          v         y
//   query side   queries   q, grad_y    k          v         grad_q
//   key side     keys      k, v         q, facts   grad_y    grad_k, grad_v
//
// Backward makes the scores once for each side. That is seven products where five would do, but no two blocks add to
// one gradient, so results are repeatable.
#pragma once

#include <algorithm>

#include "gpu/sm90/support.h"

namespace lightop::attention::hopper {

using lightop::gpu::kSwizzleBytes;
using lightop::gpu::kTileRowBytes;
using lightop::gpu::kWarpgroupWarps;

// Where both of the key side's sums do not fit in the registers, each has a pass of its own.
enum class Pass { kForward, kQueryGradient, kKeyGradient, kValueGradient, kKeyAndValueGradients };

constexpr int kPanel = 64;  // a warpgroup's rows, and the elements in a row of shared memory
constexpr int kPanelBytes = kPanel * kTileRowBytes;
constexpr int kWarpRows = kPanel / kWarpgroupWarps;
constexpr int kMostDepth = 256, kMostDepthOfBothGradients = 128;
constexpr int kMostStages = 4;

// What the query side tells the key side of 64 queries. A probability is exp2((logit - base) * log2(e) + offset).
struct Facts {
  float base[kPanel], offset[kPanel];
  float mean_grad[kPanel];  // the sum of grad_y * y
};

// Where a warp lines up the diagonals of the logits' gradient, to sum them for a relative bias.
struct Diagonals {
  static constexpr int kMargin = 8, kWidth = kPanel + 8;
  float rows[8][kMargin + kWidth + kMargin];
};

// What chooses a kernel. Narrower heads are padded with zeros by the copy engine.
struct Form {
  constexpr bool is_key_side() const { return pass != Pass::kForward && pass != Pass::kQueryGradient; }
  constexpr int value_depth() const { return depth == 192 ? 128 : depth; }  // DeepSeek's heads
  constexpr int rows() const { return warpgroups * kPanel; }
  // Narrow heads with changed scores are bound by the latency of their arithmetic, which more warps hide. So a block
  // then has teams of one warpgroup, each with a producer, rings and tasks of its own.
  constexpr int teams() const { return changes_scores && warpgroups == 1 && depth == kPanel ? 3 : 1; }
  // As many as the registers and the shared memory hold.
  constexpr int columns() const {
    const int widest = pass == Pass::kForward ? 192 : pass == Pass::kQueryGradient ? 128 : 64;
    return !changes_scores && depth <= widest ? 2 * kPanel : kPanel;
  }

  Pass pass;
  bool changes_scores;  // by a bias, a soft cap or dropout
  int depth, warpgroups;
};

// Of a team. In backward, two warpgroups' resident rows would leave the widest heads no room for a bias.
constexpr int usual_warpgroups(Pass pass, bool changes_scores, int depth) {
  return changes_scores && (depth == kPanel || (depth > 128 && pass != Pass::kForward)) ? 1 : 2;
}

template <Dtype kElement, Pass kOwnPass, bool kChanges, int kHeadDepth,
          int kConsumers = usual_warpgroups(kOwnPass, kChanges, kHeadDepth)>
struct Tiling {
  static constexpr Form kForm{kOwnPass, kChanges, kHeadDepth, kConsumers};
  static constexpr Dtype kDtype = kElement;
  static constexpr Pass kPass = kOwnPass;
  static constexpr bool kChangesScores = kChanges, kIsKeySide = kForm.is_key_side();
  static constexpr int kDepth = kHeadDepth, kValueDepth = kForm.value_depth();
  static constexpr int kTeams = kForm.teams(), kWarpgroups = kConsumers;
  static constexpr int kRows = kForm.rows(), kColumns = kForm.columns();
  static constexpr bool kMakesLogitGradient = kPass != Pass::kForward && kPass != Pass::kValueGradient;
  static constexpr bool kMakesValueGradient = kPass == Pass::kValueGradient || kPass == Pass::kKeyAndValueGradients;

  // Places within a stage, and the stages' sizes.
  static constexpr int kOtherResident = 2 * kRows * kDepth;
  static constexpr int kResidentBytes = kOtherResident + (kMakesLogitGradient ? 2 * kRows * kValueDepth : 0);
  static constexpr int kBias = 2 * kColumns * kDepth, kBiasBytes = kChangesScores ? kWarpgroups * kPanelBytes : 0;
  static constexpr int kFacts = kBias + kBiasBytes, kFactsBytes = kIsKeySide ? kColumns / kPanel * sizeof(Facts) : 0;
  static constexpr int kFirstBytes = round_up(kFacts + kFactsBytes, kSwizzleBytes);
  static constexpr int kSecondBytes = 2 * kColumns * kValueDepth;
  static constexpr int kDiagonalsBytes =
      kChangesScores && kPass == Pass::kQueryGradient
          ? round_up(kWarpgroups * kWarpgroupWarps * sizeof(Diagonals), kSwizzleBytes)
          : 0;
  static constexpr int kControlBytes = 1024, kMostBytes = 227 * 1024 / kTeams;

 private:
  struct Stages {
    int resident = 1, first = 2, second = 1;

    constexpr int bytes() const {
      return resident * kResidentBytes + first * kFirstBytes + second * kSecondBytes + kDiagonalsBytes + kControlBytes;
    }
    constexpr void add_if_room(int& ring) {
      if (++ring; bytes() > kMostBytes) --ring;
    }
  };

  // In the order of their worth. The ring whose stages are held the longer gets each further one first.
  static constexpr Stages kStages = [] {
    Stages stages;
    stages.add_if_room(stages.second);
    stages.add_if_room(stages.resident);
    // Decoding is fastest with 128 KB on their way.
    const bool decodes = kPass == Pass::kForward && kWarpgroups * kTeams == 1;
    for (int depth = 2; depth < (decodes && kDepth > kPanel ? 2 : kMostStages); ++depth) {
      stages.add_if_room(kPass == Pass::kForward ? stages.second : stages.first);
      stages.add_if_room(kPass == Pass::kForward ? stages.first : stages.second);
    }
    return stages;
  }();

 public:
  static constexpr int kResidentStages = kStages.resident, kFirstStages = kStages.first, kSecondStages = kStages.second;
  static constexpr int kFirstRing = kResidentStages * kResidentBytes;
  static constexpr int kSecondRing = kFirstRing + kFirstStages * kFirstBytes;
  static constexpr int kDiagonals = kSecondRing + kSecondStages * kSecondBytes;
  static constexpr int kControl = kDiagonals + kDiagonalsBytes, kTeamBytes = kControl + kControlBytes;
  static_assert(kTeamBytes % kSwizzleBytes == 0 && kTeamBytes <= kMostBytes);
  static_assert(!kChangesScores || kColumns == kPanel, "a bias, its diagonals and dropout's bits come by the panel");
};

}  // namespace lightop::attention::hopper
