// Runs a recorded list of kernel calls in one parallel region. See backends/native/_program.py.
#include <vector>

#include "core/matrix.h"
#include "core/runtime.h"

namespace {

struct Arguments {
  FT_FIELDS(
  Index calls, words;  // An array. For each call: its kernel, its number of words, and those.
  Index patches, patch_words;  // Pairs: a word of `calls`, and which of the `values` to add to it.
  Index values;  // The first stands for the address of the scratch memory.
  Index scratch_bytes, threads;
  )
};

const Index* array_at(Index address) { return reinterpret_cast<const Index*>(address); }

void replay(const Arguments& call) {
  std::vector<Index> words(array_at(call.calls), array_at(call.calls) + call.words);
  const Buffer scratch(1, ceil_div(call.scratch_bytes, sizeof(float)));
  const Index *patches = array_at(call.patches), *values = array_at(call.values);
  for (Index i = 0; i < call.patch_words; i += 2) {
    const Index value = patches[i + 1];
    words[patches[i]] += value ? values[value] : reinterpret_cast<Index>(scratch.data);
  }
  int status = kDone;
  const auto run_all = [&] {
    for (size_t i = 0; i < words.size() && status == kDone; i += 2 + words[i + 1]) {
      const auto kernel = reinterpret_cast<int (*)(const void*, int)>(words[i]);
      status = kernel(&words[i + 2], words[i + 1] * sizeof(Index));
    }
  };
  Crew crew;
  if (call.threads == 1 || call.words == 2 + words[1]) {  // A lone kernel gathers its own threads.
    run_all();
  } else {
    in_parallel(call.threads, [&] { crew.lead(run_all); }, [&] { crew.help(); });
  }
  if (status != kDone) throw std::bad_alloc();
}

}  // namespace

FT_KERNEL(replay)
