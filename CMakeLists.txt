cmake_minimum_required(VERSION 3.18)
project(fast_transformers_kernels LANGUAGES CXX)

option(FT_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(KERNEL_SOURCES
    csrc/dense.cpp
    csrc/encoder_step.cpp
    csrc/hamming.cpp
    csrc/matmul.cpp
    csrc/scan_backward.cpp
    csrc/scan_chunk.cpp
    csrc/scan_forward.cpp
    csrc/scan_streams.cpp
    csrc/softmax_backward.cpp
    csrc/softmax_forward.cpp
    csrc/softmax_tiles.cpp
    csrc/tensor.cpp
    csrc/top_keys.cpp)

# GCC's OpenMP is the runtime that torch has loaded, so the two share one thread pool. Any other
# would be a second pool, spinning against the first: those builds use plain threads.
find_package(Threads REQUIRED)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  find_package(OpenMP)
endif()

# One library per instruction set, so that no wide instruction can leak into a narrower build.
function(add_kernels name)
  add_library(${name} MODULE ${KERNEL_SOURCES})
  set_target_properties(${name} PROPERTIES PREFIX "kernels_" SUFFIX ".so")
  set(flags -O2 -ffp-contract=fast -fno-math-errno -fno-strict-aliasing ${ARGN})
  if(MSVC) # clang-cl
    list(TRANSFORM flags PREPEND "/clang:")
  else()
    list(APPEND flags -Wall -Wextra)
  endif()
  target_compile_options(${name} PRIVATE ${flags})
  target_link_libraries(${name} PRIVATE Threads::Threads $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
  if(FT_SANITIZE)
    target_compile_options(${name} PRIVATE -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
    target_link_options(${name} PRIVATE -fsanitize=address,undefined)
  endif()
  install(TARGETS ${name} DESTINATION fast_transformers/backends/native)
endfunction()

add_kernels(baseline)
target_sources(baseline PRIVATE csrc/cpu.cpp)

include(CheckCXXSourceCompiles)
check_cxx_source_compiles("#ifndef __x86_64__\n#error\n#endif\nint main() {}" TARGET_IS_X86_64)
if(TARGET_IS_X86_64)
  set(AVX2_FLAGS -mavx2 -mfma -mf16c -mpopcnt)
  add_kernels(avx2 ${AVX2_FLAGS})
  add_kernels(avx512 ${AVX2_FLAGS} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()
