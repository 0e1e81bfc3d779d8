// Threads and scratch memory for a list of jobs, such as the matrices of a step.
//
// A thread owns a job from start to end, so a small matrix stays in one core's cache. A thread
// with no job of its own takes tasks from the others' loops, so a large matrix is shared and no
// core waits at a barrier. Kernels cut inexact sums by shape alone, so the team changes no result.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <vector>

namespace rg {

extern const char* const kThreading;

// Jobs run side by side while their scratch fits in this, times the number of threads.
constexpr int64_t kWorkspacePerThread = int64_t{32} << 20;

// Hands out pieces of a job's scratch. Without memory it only adds up their sizes.
class Arena {
 public:
  explicit Arena(char* memory = nullptr) : memory_(memory) {}

  template <class T>
  T* take(int64_t count) {
    char* piece = memory_ ? memory_ + used_ : nullptr;
    used_ += (count * int64_t{sizeof(T)} + 63) / 64 * 64;
    return reinterpret_cast<T*>(piece);
  }
  int64_t used() const { return used_; }

 private:
  char* memory_;
  int64_t used_ = 0;
};

// The owner of a job, with whoever is free to help.
class alignas(128) Team {
 public:
  // Calls task(0) ... task(count - 1), in any order, and returns when all have ended.
  template <class Task>
  void parallel_for(int64_t count, const Task& task) {
    share(count, &task,
          [](const void* erased, int64_t index) { (*static_cast<const Task*>(erased))(index); });
  }

  // The threads that a loop can count on. More join when their own jobs have ended.
  int expected_size() const { return open_ ? share_of_threads_ : 1; }

 private:
  friend class Wave;
  using Call = void (*)(const void* task, int64_t index);

  // A loop is cut into a range for each thread, which takes its own before any other's. So a thread
  // meets the same rows loop after loop, and finds them in its cache.
  struct alignas(128) Range {
    std::atomic<int64_t> unclaimed{0};
    int64_t end = 0;
  };

  void share(int64_t count, const void* task, Call call);
  bool take_tasks(int thread);

  std::vector<Range> ranges_;
  int owner_ = 0, share_of_threads_ = 1;
  std::atomic<int64_t> unfinished_{0};
  const void* task_ = nullptr;
  Call call_ = nullptr;
  bool open_ = false;  // to helpers
};

struct Job {
  int64_t scratch;  // bytes
  double work;      // about the cycles that one core would take
  int loops = 4;    // about how often it calls parallel_for
};

// Calls run(index, team, arena) for each job. Subnormal results flush to zero meanwhile.
// Memory is allocated first, so running out of it changes nothing.
void run_jobs(const std::vector<Job>& jobs, int threads,
              const std::function<void(int64_t, Team&, Arena)>& run);

}  // namespace rg
