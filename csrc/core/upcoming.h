// Cache lines that this thread will need soon. One head's rows lie too far apart for the processor
// to guess them, and asking for many at once stalls it just the same. So a kernel lists them, and
// `matmul` asks for them bit by bit, which hides the wait under the arithmetic.
#pragma once

#include <algorithm>

#include "core/simd.h"

class Upcoming {
  static constexpr Index kCapacity = 2048, kLine = 64, kPaceUnit = 1 << 16;
  uintptr_t lines_[kCapacity];
  Index next_, end_;
  Index work_;  // Multiply-adds of vectors, since this list began.
  Index pace_;  // Lines for each kPaceUnit of those.
  Index last_work_;

  void keep_pace_with(Index lines) {
    pace_ = std::max(pace_, std::min(lines * kPaceUnit / (last_work_ + 1), kPaceUnit));
  }

 public:
  static Upcoming& mine();
  // What was not fetched by now is too late. The new list is taken to come with as much arithmetic
  // as the last one. Its pace spreads the longer of the two evenly over that.
  static Upcoming& fresh() {
    Upcoming& upcoming = mine();
    if (upcoming.end_) {
      upcoming.last_work_ = upcoming.work_, upcoming.pace_ = 0;
      upcoming.keep_pace_with(upcoming.end_);
    }
    upcoming.next_ = upcoming.end_ = upcoming.work_ = 0;
    return upcoming;
  }

  // `count` rows of `bytes` bytes. row(i) gives an address. Those that do not fit are left out.
  template <class Row>
  FT_INLINE void add(Index count, Index bytes, Row row) {
    typedef uintptr_t Four __attribute__((vector_size(4 * sizeof(uintptr_t))));
    const Index lines = (bytes + kLine - 1) / kLine, room = kCapacity - 3 - end_;
    if (count <= 0 || lines > room) return;
    if (count * lines > room) count = room / lines;
    uintptr_t* list = lines_ + end_;
    keep_pace_with(end_ += count * lines);
    // Four lines at a time. The last four go first, as they may spill into the next row's place.
    for (Index line = (lines - 1) & -4; line >= 0; line -= 4) {
      const Four offsets = (Four{0, 1, 2, 3} + uintptr_t(line)) * uintptr_t(kLine);
      for (Index i = 0; i < count; ++i) {
        const Four addresses = offsets + reinterpret_cast<uintptr_t>(row(i));
        std::memcpy(list + i * lines + line, &addresses, sizeof addresses);
      }
    }
  }

  bool is_empty() const { return !end_; }

  struct Lines {
    const uintptr_t* addresses;
    Index count;
  };
  // The lines for a tile that does `work` multiply-adds in so many steps: one per step at most.
  FT_INLINE Lines take(Index steps, Index work) {
    const Index share = work * pace_ / kPaceUnit + 1;
    const Lines lines{lines_ + next_, std::min({share, steps, end_ - next_})};
    next_ += lines.count, work_ += work;
    return lines;
  }
};
