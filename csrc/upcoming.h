// Cache lines that this thread will need soon. One head's rows lie too far apart for the processor
// to guess them, and asking for many at once stalls it just the same. So a kernel lists them, and
// `matmul` asks for one every step or two, which hides the wait under the arithmetic.
#pragma once

#include "simd.h"

class Upcoming {
  static constexpr Index kCapacity = 2048, kLine = 64;
  uintptr_t lines_[kCapacity];
  Index next_, end_;
  Index steps_, earlier_steps_;  // Of `matmul`, during this list and during the one before.

 public:
  static Upcoming& mine();
  // What was not fetched by now is too late.
  static Upcoming& fresh() {
    Upcoming& upcoming = mine();
    upcoming.earlier_steps_ = upcoming.steps_;
    upcoming.next_ = upcoming.end_ = upcoming.steps_ = 0;
    return upcoming;
  }

  // `count` rows of `bytes` bytes. row(i) gives an address. Those that do not fit are left out.
  template <class Row>
  FT_INLINE void add(Index count, Index bytes, Row row) {
    typedef uintptr_t Four __attribute__((vector_size(4 * sizeof(uintptr_t))));
    const Index lines = (bytes + kLine - 1) / kLine;
    Index end = end_;
    for (Index i = 0; i < count && end + lines + 3 <= kCapacity; ++i, end += lines) {
      Four addresses = Four{0, kLine, 2 * kLine, 3 * kLine} + reinterpret_cast<uintptr_t>(row(i));
      for (Index line = 0; line < lines; line += 4, addresses += 4 * kLine) {
        std::memcpy(lines_ + end + line, &addresses, sizeof addresses);
      }
    }
    end_ = end;
  }

  struct Lines {
    const uintptr_t* addresses;
    Index count;
  };
  // The lines for a tile of so many steps. One per step is more than memory delivers, so the pace
  // halves if the list will still be done in time. The last list tells how much time there is.
  FT_INLINE Lines take(Index steps) {
    const Index waiting = end_ - next_;
    const Index most = earlier_steps_ - steps_ >= 2 * waiting ? steps / 2 : steps;
    const Lines lines{lines_ + next_, most < waiting ? most : waiting};
    next_ += lines.count, steps_ += steps;
    return lines;
  }
};
