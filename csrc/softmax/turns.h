// Lets jobs that run at the same time add to the same sums in a fixed order, so that the sums need
// no copy per thread and still repeat bit for bit.
#pragma once

#include <atomic>
#include <limits>
#include <thread>
#include <vector>

#include "core/simd.h"

// Jobs belong to chains, and only those of one chain share sums. A job goes through the keys in
// ascending order, and adds at a key once all the earlier jobs of its chain are past it. So they
// follow one another closely, and the oldest never waits.
class Turns {
  const Index chains_;
  std::atomic<Index> started_{0};
  std::vector<std::atomic<Index>> reached_;  // By job: it is done with all the keys before this.
  std::vector<std::atomic<Index>> ended_;    // By chain: at least so many of its first jobs have.

 public:
  static constexpr Index kEnd = std::numeric_limits<Index>::max();

  Turns(Index chains, Index jobs_per_chain)
      : chains_(chains), reached_(chains * jobs_per_chain), ended_(chains) {}

  // The next job. They are handed out in order, so any that it waits for is running.
  class Job {
    Turns& turns_;

    std::atomic<Index>& reached(Index job) const {
      return turns_.reached_[job * turns_.chains_ + chain];
    }
    Job(Turns& turns, Index ticket)
        : turns_(turns), chain(ticket % turns.chains_), number(ticket / turns.chains_) {}

   public:
    const Index chain, number;

    explicit Job(Turns& turns) : Job(turns, turns.started_++) {}
    Job(const Job&) = delete;
    ~Job() { move_to(kEnd); }  // Also if it fails, or the others would wait for ever.

    void move_to(Index key) const { reached(number).store(key, std::memory_order_release); }

    // Returns once the earlier jobs are done with all the keys before `end`.
    void wait_for(Index end) const {
      Index earlier = turns_.ended_[chain];
      while (earlier < number && reached(earlier) == kEnd) turns_.ended_[chain] = ++earlier;
      for (; earlier < number; ++earlier) {
        while (reached(earlier) < end) std::this_thread::yield();
      }
    }
  };
};
