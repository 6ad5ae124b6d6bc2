#pragma once

#include "scheduler.h"

namespace cute {

inline bool elect_one_sync() { return emulator::own_lane() == 0; }

}  // namespace cute
