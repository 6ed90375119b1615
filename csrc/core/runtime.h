// How a kernel spreads over threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>
#include <vector>

#if defined(_OPENMP)
#include <omp.h>
#endif

#include "core/arguments.h"
#include "core/crew.h"

#if defined(_OPENMP)
constexpr bool kHasPool = true;
#else
constexpr bool kHasPool = false;  // Each call starts its own threads.
#endif

// One thread for a small job, else all of them: OpenMP rebuilds its pool when the count changes.
inline Index threads_for(double multiplications, Index available) {
  constexpr double kWorthSharing = kHasPool ? 2e5 : 1e7;
  constexpr double kWorthPosting = 2e4;  // To a crew, which is waiting already.
  return multiplications < (Crew::mine() ? kWorthPosting : kWorthSharing) ? 1 : available;
}

// Runs lead() on this thread, and help() on the others. Neither may throw.
template <class Lead, class Help>
void in_parallel(Index threads, Lead lead, Help help) {
#if defined(_OPENMP)
#pragma omp parallel num_threads(int(threads))
  omp_get_thread_num() ? help() : lead();
#else
  std::vector<std::thread> others;
  try {
    for (Index i = 1; i < threads; ++i) others.emplace_back(help);
  } catch (const std::exception&) {  // The threads that did start share all the work.
  }
  lead();
  for (std::thread& thread : others) thread.join();
#endif
}

// Deals out tasks. If they are many, each thread starts on a run of its own, and then helps with
// the others. So the rows that it wrote in one kernel are mostly those that it reads in the next,
// which counts where cores share no cache.
class Tasks {
  static constexpr Index kMostRuns = 16, kShortestRun = 4;
  struct alignas(64) Run {
    std::atomic<Index> next;
    Index end;
  };
  [[maybe_unused]] const Index threads_;  // Only OpenMP numbers them.
  const Index count_;
  Run runs_[kMostRuns];

 public:
  Tasks(Index tasks, Index threads)
      : threads_(threads),
        count_(kHasPool && tasks >= kShortestRun * threads ? std::min(threads, kMostRuns) : 1) {
    for (Index i = 0; i < count_; ++i) {
      runs_[i].next.store(tasks * i / count_, std::memory_order_relaxed);
      runs_[i].end = tasks * (i + 1) / count_;
    }
  }

  // The next task for this thread, or -1. `finished` starts at 0, and counts the runs.
  Index take(Index& finished) {
#if defined(_OPENMP)
    const Index own = count_ > 1 ? omp_get_thread_num() * count_ / threads_ : 0;
#else
    const Index own = 0;
#endif
    for (; finished < count_; ++finished) {
      Run& run = runs_[(own + finished) % count_];
      if (const Index task = run.next++; task < run.end) return task;
    }
    return -1;
  }
};

// The threads that work on one kernel call.
class Team {
  std::atomic<Index> idle_{0};
  std::atomic<bool> failed_{false};
  Crew* const crew_ = Crew::mine();

  template <class Work>
  void perform(const Work& work) {
    try {
      [[maybe_unused]] const FlushSubnormals flush;
      work();
    } catch (const std::exception&) {
      failed_ = true;
    }
    ++idle_;
  }

 public:
  // Each thread calls make_worker() once, then worker(task) for the tasks that it takes.
  // A task's result must not depend on the thread, so that runs repeat bit for bit.
  template <class MakeWorker>
  void run(Index tasks, Index threads, MakeWorker make_worker) {
    Tasks remaining(tasks, threads);
    const auto take_tasks = [&] {
      Index finished = 0, task = remaining.take(finished);
      if (task < 0) return;
      auto worker = make_worker();
      for (; task >= 0 && !failed_; task = remaining.take(finished)) worker(task);
    };
    const auto work = [&] { perform(take_tasks); };
    if (threads <= 1 || tasks <= 1) {
      work();
    } else if (Crew::mine()) {
      crew_->share(work);
    } else {
      in_parallel(kHasPool ? threads : std::min(threads, tasks), work, work);
    }
    if (failed_) throw std::bad_alloc();
  }

  // Cores differ in speed, so a long task calls this now and then. If a thread has run out of
  // tasks, split() takes some work off this one and returns it as a function for that thread.
  template <class Split>
  void offer([[maybe_unused]] Split split) {
#if defined(_OPENMP)  // Plain threads end when they run out.
    Index idle = idle_;
    if (crew_ || idle == 0 || !idle_.compare_exchange_strong(idle, idle - 1)) return;
    const auto work = split();
#pragma omp task firstprivate(work)
    perform(work);
#endif
  }
};

template <class MakeWorker>
void run_tasks(Index tasks, Index threads, MakeWorker make_worker) {
  Team().run(tasks, threads, make_worker);
}
