// Parallel loops. Work is always cut so that no result depends on the number of threads.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>

class Team {
 public:
  explicit Team(int threads = 1) : threads_(forked ? 1 : std::max(threads, 1)) {}

  int threads() const { return threads_; }

  // This team if `work`, in multiply-adds, repays waking it; otherwise one thread.
  Team sized_for(int64_t work) const { return work < 200'000 ? Team() : *this; }

  // Calls task(i) for every i, handing them out as threads come free.
  template <class Task>
  void for_each(int64_t count, Task task) const {
    if (threads_ == 1 || count <= 1) {
      for (int64_t i = 0; i < count; ++i) task(i);
      return;
    }
    Failure failure;
#pragma omp parallel for schedule(dynamic) num_threads(threads_)
    for (int64_t i = 0; i < count; ++i) failure.guard([&] { task(i); });
    failure.rethrow();
  }

  // Calls task(begin, end) on one range a thread. Each begins at a multiple of `grain`, and goes
  // to the same thread every time, whose own cache may still hold it.
  template <class Task>
  void for_ranges(int64_t count, int64_t grain, Task task) const {
    if (threads_ == 1 || count <= grain) return task(int64_t{0}, count);
    const int64_t grains = (count + grain - 1) / grain;
    Failure failure;
#pragma omp parallel for schedule(static) num_threads(threads_)
    for (int t = 0; t < threads_; ++t) {
      const int64_t begin = grains * t / threads_ * grain;
      const int64_t end = std::min(count, grains * (t + 1) / threads_ * grain);
      if (begin < end) failure.guard([&] { task(begin, end); });
    }
    failure.rethrow();
  }

  // OpenMP's threads do not survive a fork, and waiting for them would hang the child.
  static void stay_serial_after_fork() {
    pthread_atfork(nullptr, nullptr, [] { forked = true; });
  }

 private:
  // Carries an exception out of a parallel region, and skips the tasks that are left.
  struct Failure {
    std::exception_ptr error;
    std::atomic<bool> failed{false};
    template <class Body>
    void guard(Body body) {
      try {
        if (!failed) body();
      } catch (...) {
        failed = true;
#pragma omp critical(pointtfa_failure)
        error = std::current_exception();
      }
    }
    void rethrow() const {
      if (error) std::rethrow_exception(error);
    }
  };

  static inline bool forked = false;
  int threads_;
};
