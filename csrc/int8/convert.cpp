// Rows of an embedding to floats, and keys or values to the rows of an int8 cache.
#include "core/byte_dots.h"
#include "core/runtime.h"
#include "dense/scratch.h"
#include "int8/packed.h"

namespace {

struct LookupCall {
  FT_FIELDS(
  Tensor table;  // Packed, or (rows, width) floats.
  Tensor tokens;  // int64 (count,). The caller has checked them.
  Tensor y;
  Index threads;
  )
};

void unpack(Packed weight, Index output, float* row) {
  const Index depth = weight.depth();
  const char* first = weight.line(output, 0);
  spread(row, depth, [=](Index start, int v) FT_INLINE_LAMBDA {
    uint32_t fours[kLanes / 4];
    FT_UNROLL for (int i = 0; i < kLanes / 4; ++i) {
      fours[i] = load<uint32_t>(first + start * kBlockOutputs + (v * kLanes / 4 + i) * kBlockLine);
    }
    return __builtin_convertvector((Ints)widen(load<Bytes>(fours)) - kWeightOffset, Vec);
  });
  weight.unmix(row, load<float>(weight.scales(output)), load<float>(weight.shares(output)));
}

void lookup(const LookupCall& call) {
  constexpr Index kShare = 64;
  if (!call.y.data) return;
  const Index count = call.y.size[0], width = call.y.size[1];
  run_tasks(ceil_div(count, kShare), threads_for(16. * count * width, call.threads), [&] {
    return [&, scratch = Buffer(1, width + 64)](Index task) {
      for (Index i = task * kShare; i < std::min(count, (task + 1) * kShare); ++i) {
        const Index token = call.tokens.at<Index>(i);
        if (call.table.dtype == Dtype::kByte) {
          unpack({call.table}, token, scratch.data);
        } else {
          Rows::of_table(call.table).read(token, scratch.data);
        }
        Rows::of_table(call.y).write(i, scratch.data);
      }
    };
  });
}

struct RoundCall {
  FT_FIELDS(
  Tensor x, y;  // (N,H,T,E), and int8 (N,H,T,E+4) or int16 (N,H,T,E+2) with contiguous rows.
  Index threads;
  )
};

void round_rows(const RoundCall& call) {
  if (!call.y.data) return;
  const Index heads = call.x.size[1], width = call.x.size[3], bytes = width * call.y.element_size();
  run_tasks(call.x.size[0] * heads, threads_for(call.x.bytes(), call.threads), [&] {
    return [&, scratch = Buffer(2, width)](Index task) {
      const Rows x = Rows::of_matrix(call.x, task / heads, task % heads);
      for (Index i = 0; i < call.x.size[2]; ++i) {
        char* target = call.y.address(task / heads, task % heads, i);
        x.read(i, scratch[0]);
        const Rounded rounded =
            call.y.dtype == Dtype::kInt8
                ? round_row(scratch[0], width, reinterpret_cast<int8_t*>(scratch[1]))
                : round_row(scratch[0], width, reinterpret_cast<int16_t*>(scratch[1]));
        std::memcpy(target, scratch[1], bytes);
        store(target + bytes, rounded.scale);
      }
    };
  });
}

}  // namespace

FT_KERNEL(lookup)
FT_KERNEL(round_rows)
