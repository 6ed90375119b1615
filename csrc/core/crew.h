// Threads that stay together through a run of short kernels, which then start in nanoseconds.
#pragma once

#include <atomic>
#include <thread>

#include "core/simd.h"

// One thread leads and posts jobs; the others join each job if they come in time. So the leader
// never waits for a thread that the system has put aside, unless that one holds a task.
class Crew {
  struct Job {
    void (*call)(const void*);
    const void* work;
  };
  // `door_` counts the helpers that are inside in its low half, and the jobs in its high half.
  static constexpr uint64_t kOpen = 1u << 31, kInside = kOpen - 1, kNextJob = uint64_t{1} << 32;
  alignas(64) std::atomic<uint64_t> door_{0};
  Job job_{};
  std::atomic<bool> dismissed_{false};

  template <class Condition>
  static void wait_until(Condition condition) {
    for (int spins = 0; !condition(); ++spins) {
      spins < 2000 ? relax() : std::this_thread::yield();
    }
  }

 public:
  // The crew that this thread leads, if any.
  static Crew*& mine() {
    static thread_local Crew* crew = nullptr;
    return crew;
  }

  // Runs work() here, and on any helper that is free. Returns when all of them are done.
  template <class Work>
  void share(const Work& work) {
    job_ = {[](const void* shared) { (*static_cast<const Work*>(shared))(); }, &work};
    mine() = nullptr;  // A task is no leader.
    door_ += kNextJob + kOpen;
    work();
    door_ -= kOpen;
    wait_until([&] { return !(door_ & kInside); });
    mine() = this;
  }

  template <class Lead>
  void lead(Lead lead) {
    mine() = this;
    lead();
    mine() = nullptr;
    dismissed_ = true;
  }

  void help() {
    for (uint64_t done = 0, door = 0;;) {
      wait_until([&] { return ((door = door_) & kOpen && door / kNextJob != done) || dismissed_; });
      if (dismissed_) return;
      if (!door_.compare_exchange_weak(door, door + 1)) continue;
      job_.call(job_.work);
      done = door / kNextJob;
      --door_;
    }
  }
};
