// How a kernel is entered from outside. Its arguments cross by name: each library tells the caller
// how it declared them, and the caller packs them to match.
#pragma once

#include <exception>
#include <string>

#include "core/simd.h"

#if defined(_WIN32)
#define FT_EXPORT extern "C" __declspec(dllexport)
#else
#define FT_EXPORT extern "C" __attribute__((visibility("default")))
#endif

// Declares all the fields of a struct. Each is a Tensor, an Index, a double or an enum of words.
#define FT_FIELDS(...) \
  __VA_ARGS__          \
  static std::string fields() { return #__VA_ARGS__; }
#define FT_MORE_FIELDS(Base, ...) \
  __VA_ARGS__                     \
  static std::string fields() { return Base::fields() + #__VA_ARGS__; }

// An enumerator that the caller spells out, in up to eight letters.
constexpr uint64_t word(const char* letters) {
  return *letters ? uint8_t(*letters) | word(letters + 1) << 8 : 0;
}

enum Status { kDone, kOutOfMemory, kWrongArguments };

// No exception leaves a kernel.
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

template <class Arguments>
const char* fields_of(void (*)(const Arguments&)) {
  static const std::string fields = Arguments::fields();
  return fields.c_str();
}

#define FT_KERNEL(name)                                                                       \
  FT_EXPORT int ft_##name(const void* packed, int size) { return enter(name, packed, size); } \
  FT_EXPORT const char* ft_##name##_fields() { return fields_of(name); }
