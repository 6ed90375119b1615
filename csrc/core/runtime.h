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
    std::atomic<Index> next{0};
    const auto take_tasks = [&] {
      Index task = next++;
      if (task >= tasks) return;
      auto worker = make_worker();
      for (; task < tasks && !failed_; task = next++) worker(task);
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
