// Intel's AMX: eight registers of 16 x 16 entries, which multiply pairs of bfloat16s or fours of
// bytes.
#pragma once

#include "core/matrix.h"

// While it lives, this thread's registers have our shapes. Then they get back those that they had,
// since torch uses them on the same threads. `ft_request_matrix_unit` must have said yes.
class MatrixUnit {
  struct alignas(64) Shapes {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } saved_;

 public:
  MatrixUnit();
  MatrixUnit(const MatrixUnit&) = delete;
  ~MatrixUnit();

  // For a dense, plain and paired left factor, with kOverwriteScaled or kScaleColumns.
  static void multiply(const Product& product);
  // sums (32 x 32, int32) = 32 rows of signed bytes, times two blocks of packed unsigned ones.
  static void multiply_bytes(Matrix sums, const int8_t* rows, Index stride, const char* first,
                             const char* second, Index depth);
};
