// Runs a recorded list of kernel calls in one parallel region. See backends/native/_program.py.
#include <vector>

#include "core/runtime.h"
#include "core/tensor.h"

namespace {

struct Arguments {
  FT_FIELDS(
  Tensor calls;    // For each: the kernel's address, the number of words, and the words.
  Tensor patches;  // (count, 2): a word of `calls`, and which of the `values` to add to it.
  Tensor values;   // The first stands for the address of the scratch memory.
  Index scratch_bytes, threads;
  )
};

void replay(const Arguments& call) {
  const Index* recorded = &call.calls.at<Index>(0);
  std::vector<Index> words(recorded, recorded + call.calls.size[0]);
  const Buffer scratch(1, ceil_div(call.scratch_bytes, sizeof(float)));
  for (Index i = 0; i < call.patches.size[0]; ++i) {
    const Index value = call.patches.at<Index>(i, 1);
    words[call.patches.at<Index>(i, 0)] +=
        value ? call.values.at<Index>(value) : reinterpret_cast<Index>(scratch.data);
  }
  int status = kDone;
  const auto run_all = [&] {
    for (size_t i = 0; i < words.size() && status == kDone; i += 2 + words[i + 1]) {
      const auto kernel = reinterpret_cast<int (*)(const void*, int)>(words[i]);
      status = kernel(&words[i + 2], words[i + 1] * sizeof(Index));
    }
  };
  Crew crew;
  if (call.threads == 1) {
    run_all();
  } else {
    in_parallel(call.threads, [&] { crew.lead(run_all); }, [&] { crew.help(); });
  }
  if (status != kDone) throw std::bad_alloc();
}

}  // namespace

FT_KERNEL(replay)
