// Runs csrc/cuda's K-means on a job from standard input, and writes the centroids to standard
// output.
#include "simt.h"
// The kernels build on the header above.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "kmeans.cuh"

struct Emulator {
  Lanes lanes{kThreads};
  std::vector<std::vector<char>> memory;

  // Each array is apart, for AddressSanitizer, and starts as NaN or -1.
  void* allocate(int64_t bytes) { return memory.emplace_back(bytes, char(0xff)).data(); }
  void upload(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }
  int32_t read(const int32_t* from) { return *from; }
  void launch(void (*kernel)(Problem, int), int64_t blocks, Problem problem, int step) {
    lanes.run(blocks, [=] { kernel(problem, step); });
  }

  template <class T>
  T* input(size_t count) {
    T* data = static_cast<T*>(allocate(count * sizeof(T)));
    if (std::fread(data, sizeof(T), count, stdin) != count) std::abort();
    return data;
  }
};

int main() {
  Emulator device;
  const int* header = device.input<int>(7);
  const int rows = header[0], dim = header[1], classes = header[2], k = header[3];
  const int trials = header[4], iterations = header[5], settled_rows = header[6];
  const size_t size = size_t(classes) * k * dim;
  const Problem problem{device.input<float>(rows * dim),
                        device.input<float>(rows),
                        device.input<int64_t>(rows),
                        device.input<double>(classes * k * std::max(trials, 1)),
                        static_cast<float*>(device.allocate(size * sizeof(float))),
                        dim,
                        k,
                        trials,
                        settled_rows};
  const int64_t* starts = device.input<int64_t>(classes);
  run_kmeans(device, problem, starts, device.input<int64_t>(classes), classes, iterations);
  return std::fwrite(problem.centres, sizeof(float), size, stdout) != size;
}
