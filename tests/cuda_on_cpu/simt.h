// Enough of CUDA to run plain SIMT kernels on a CPU: a thread for each lane, a block at a time.
#pragma once

#include <pthread.h>

#include <cstdint>
#include <functional>
#include <thread>
#include <vector>

#define __global__
#define __device__
#define __shared__ static

struct Index {
  unsigned x;
};
inline thread_local Index threadIdx, blockIdx;

// ThreadSanitizer misses races around std::barrier, but not around this.
inline pthread_barrier_t block_barrier;
inline void __syncthreads() { pthread_barrier_wait(&block_barrier); }

inline int atomicAdd(int* to, int x) { return __atomic_fetch_add(to, x, __ATOMIC_RELAXED); }

class Lanes {
 public:
  explicit Lanes(unsigned count) {
    pthread_barrier_init(&block_barrier, nullptr, count);
    pthread_barrier_init(&gate_, nullptr, count + 1);
    for (unsigned lane = 0; lane < count; ++lane) {
      threads_.emplace_back([this, lane] {
        threadIdx.x = lane;
        for (pthread_barrier_wait(&gate_); kernel_; pthread_barrier_wait(&gate_)) {
          for (blockIdx.x = 0; blockIdx.x < blocks_; ++blockIdx.x) kernel_(), __syncthreads();
          pthread_barrier_wait(&gate_);
        }
      });
    }
  }

  ~Lanes() {
    kernel_ = nullptr;
    pthread_barrier_wait(&gate_);
    for (std::thread& thread : threads_) thread.join();
  }

  void run(unsigned blocks, std::function<void()> kernel) {
    blocks_ = blocks, kernel_ = kernel;
    pthread_barrier_wait(&gate_);
    pthread_barrier_wait(&gate_);
  }

 private:
  pthread_barrier_t gate_;
  std::vector<std::thread> threads_;
  std::function<void()> kernel_;
  unsigned blocks_ = 0;
};
