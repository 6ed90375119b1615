// How a kernel is entered from outside, and how it spreads over threads.
#pragma once

#include <atomic>
#include <exception>
#include <thread>
#include <vector>

#include "simd.h"

#if defined(_WIN32)
#define FT_EXPORT extern "C" __declspec(dllexport)
#else
#define FT_EXPORT extern "C" __attribute__((visibility("default")))
#endif

enum Status { kDone, kOutOfMemory, kWrongArguments };

// A kernel takes one struct of 8-byte fields, packed by the caller. No exception leaves it.
template <class Arguments>
Status enter(void (*kernel)(const Arguments&), const void* packed, size_t size) {
  if (size != sizeof(Arguments)) return kWrongArguments;
  Arguments arguments;
  std::memcpy(static_cast<void*>(&arguments), packed, sizeof arguments);
  try {
    kernel(arguments);
  } catch (const std::exception&) {
    return kOutOfMemory;
  }
  return kDone;
}

#define FT_KERNEL(name) \
  FT_EXPORT int ft_##name(const void* packed, int size) { return enter(name, packed, size); }

// One thread for a small job, else all of them: OpenMP rebuilds its pool when the count changes.
inline Index threads_for(double multiplications, Index available) {
#if defined(_OPENMP)
  constexpr double kWorthSharing = 2e5;
#else
  constexpr double kWorthSharing = 1e7;  // Each call starts its own threads.
#endif
  return multiplications < kWorthSharing ? 1 : available;
}

// The threads that work on one kernel call.
class Team {
  std::atomic<Index> idle_{0};
  std::atomic<bool> failed_{false};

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
    if (threads <= 1 || tasks <= 1) {
      perform(take_tasks);
    } else {
#if defined(_OPENMP)
#pragma omp parallel num_threads(int(threads))
      perform(take_tasks);
#else
      std::vector<std::thread> others;
      try {
        for (Index i = 1; i < threads && i < tasks; ++i)
          others.emplace_back([&] { perform(take_tasks); });
      } catch (const std::exception&) {  // The threads that did start share all the tasks.
      }
      perform(take_tasks);
      for (std::thread& thread : others) thread.join();
#endif
    }
    if (failed_) throw std::bad_alloc();
  }

  // Cores differ in speed, so a long task calls this now and then. If a thread has run out of
  // tasks, split() takes some work off this one and returns it as a function for that thread.
  template <class Split>
  void offer([[maybe_unused]] Split split) {
#if defined(_OPENMP)  // Plain threads end when they run out.
    Index idle = idle_;
    if (idle == 0 || !idle_.compare_exchange_strong(idle, idle - 1)) return;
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
