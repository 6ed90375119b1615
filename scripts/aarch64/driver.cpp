// Runs kernels from the library named in argv[1], for calls that arrive on standard input.
// emulated_kernels.py writes the requests and reads the replies.
#include <dlfcn.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <vector>

template <class T>
std::vector<T> receive() {
  uint64_t bytes;
  if (std::fread(&bytes, sizeof bytes, 1, stdin) != 1) std::exit(0);
  std::vector<T> items(bytes / sizeof(T));
  if (std::fread(items.data(), 1, bytes, stdin) != bytes) std::exit(1);
  return items;
}

struct alignas(64) CacheLine {
  char bytes[64];
};

int main(int, char** argv) {
  void* library = dlopen(argv[1], RTLD_NOW);
  while (library) {
    const auto symbol = receive<char>();
    auto arguments = receive<uint64_t>();
    const auto pointer_fields = receive<uint64_t>();
    auto memory = receive<CacheLine>();

    // Pointers arrive as offsets into the memory.
    for (uint64_t field : pointer_fields) arguments[field] += uint64_t(memory.data());
    const auto kernel = reinterpret_cast<int (*)(const void*, int)>(dlsym(library, symbol.data()));
    if (!kernel) break;
    std::putchar(kernel(arguments.data(), arguments.size() * sizeof(uint64_t)));
    std::fwrite(memory.data(), sizeof(CacheLine), memory.size(), stdout);
    std::fflush(stdout);
  }
  std::fprintf(stderr, "%s\n", dlerror());
  return 1;
}
