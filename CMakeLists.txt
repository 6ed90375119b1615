cmake_minimum_required(VERSION 3.18)

# Under pip, a compiler that fails costs only the kernels, unless they are required.
if(SKBUILD AND NOT "$ENV{FAST_TRANSFORMERS_REQUIRE_KERNELS}")
  set(KERNELS_ARE_OPTIONAL ON)
  set(CMAKE_CXX_COMPILER_WORKS ON) # If it does not, the build will record its own words.
endif()
project(fast_transformers_kernels LANGUAGES CXX)

option(FT_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(FT_PRECOMPILE "Read the headers that most kernels share only once" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(PACKAGE_DIR fast_transformers/backends/native)
file(GLOB_RECURSE KERNEL_SOURCES CONFIGURE_DEPENDS csrc/*.cpp)
list(FILTER KERNEL_SOURCES EXCLUDE REGEX "/cpu\\.cpp$")
file(GLOB_RECURSE CPU_DETECTION csrc/core/cpu.cpp)

# GCC's OpenMP is the runtime that torch has loaded, so the two share one thread pool. Any other
# would be a second pool, spinning against the first: those builds use plain threads.
find_package(Threads)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  find_package(OpenMP)
endif()

add_custom_target(kernels)
if(KERNELS_ARE_OPTIONAL)
  install(CODE "
    set(BUILD_DIR [[${CMAKE_BINARY_DIR}]])
    set(PACKAGE_DIR ${PACKAGE_DIR})
    include([[${CMAKE_SOURCE_DIR}/cmake/try_build.cmake]])
    if(BUILD_FAILED)
      return()
    endif()")
endif()

# One library per instruction set, so that no wide instruction can leak into a narrower build.
function(add_kernels name)
  add_library(${name} MODULE ${KERNEL_SOURCES})
  set_target_properties(${name} PROPERTIES PREFIX "kernels_" SUFFIX ".so")
  add_dependencies(kernels ${name})
  if(KERNELS_ARE_OPTIONAL)
    set_target_properties(${name} PROPERTIES EXCLUDE_FROM_ALL ON)
  endif()
  set(flags -O2 -ffp-contract=fast -fno-math-errno -fno-strict-aliasing ${ARGN})
  if(MSVC) # clang-cl
    list(TRANSFORM flags PREPEND "/clang:")
  else()
    list(APPEND flags -Wall -Wextra)
  endif()
  target_compile_options(${name} PRIVATE ${flags})
  target_include_directories(${name} PRIVATE csrc)
  target_link_libraries(${name} PRIVATE $<TARGET_NAME_IF_EXISTS:Threads::Threads>
                                        $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
  if(FT_PRECOMPILE)
    target_precompile_headers(${name} PRIVATE csrc/core/runtime.h)
  endif()
  if(FT_SANITIZE) # With these checks, -O2 takes twice as long to compile.
    target_compile_options(${name} PRIVATE -O1 -g1 -fsanitize=address,undefined
                                           -fno-sanitize-recover=all)
    target_link_options(${name} PRIVATE -fsanitize=address,undefined)
  endif()
  install(TARGETS ${name} DESTINATION ${PACKAGE_DIR})
endfunction()

add_kernels(baseline)
target_sources(baseline PRIVATE ${CPU_DETECTION})

include(CheckCXXSourceCompiles)
check_cxx_source_compiles("#ifndef __x86_64__\n#error\n#endif\nint main() {}" TARGET_IS_X86_64)
if(TARGET_IS_X86_64)
  set(AVX2_FLAGS -mavx2 -mfma -mf16c -mpopcnt)
  add_kernels(avx2 ${AVX2_FLAGS})
  add_kernels(avx512 ${AVX2_FLAGS} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()
