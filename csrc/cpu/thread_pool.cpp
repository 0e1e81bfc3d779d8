#include "cpu/thread_pool.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>
#include <numeric>
#include <thread>
#include <utility>

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace rg {
namespace {

// Below these many cycles, waking a thread or moving data to its cache costs more than it saves.
constexpr double kWorthWaking = 2e5;
constexpr double kWorthSharingLoop = 5e4;
constexpr int64_t kHugePage = int64_t{2} << 20;

bool worth_sharing(const Job& job) { return job.work > job.loops * kWorthSharingLoop; }

// Spins briefly, then lets other threads run, in case there are more threads than cores.
class Backoff {
 public:
  void wait() {
    if (++spins_ > 256) return std::this_thread::yield();
#ifdef __x86_64__
    _mm_pause();
#endif
  }

 private:
  int64_t spins_ = 0;
};

// The momentum of a dead unit decays into subnormals, which slow some x86 cores a hundredfold.
struct FlushToZero {
#ifdef __x86_64__
  const unsigned saved = _mm_getcsr();
  FlushToZero() { _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON); }
  ~FlushToZero() { _mm_setcsr(saved); }
#endif
};

// Kept from step to step, since fresh pages cost more than a small matrix's whole step.
class Workspace {
 public:
  char* reserve(int64_t bytes) {
    if (bytes > size_) {
      release();
      const int64_t size = (bytes + kHugePage - 1) / kHugePage * kHugePage;
      memory_.reset(static_cast<char*>(std::aligned_alloc(kHugePage, size)));
      if (!memory_) throw std::bad_alloc();
      size_ = size;
#ifdef MADV_HUGEPAGE
      madvise(memory_.get(), size, MADV_HUGEPAGE);
#endif
    }
    return memory_.get();
  }
  void release() {
    memory_.reset();
    size_ = 0;
  }

 private:
  std::unique_ptr<char, void (*)(void*)> memory_{nullptr, std::free};
  int64_t size_ = 0;
};

void on_threads(int threads, const std::function<void(int)>& work) {
  if (threads == 1) return work(0);
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
  work(omp_get_thread_num());
#else
  std::vector<std::thread> others;
  for (int i = 1; i < threads; ++i) others.emplace_back(work, i);
  work(0);
  for (auto& other : others) other.join();
#endif
}

}  // namespace

#ifdef _OPENMP
const char* const kThreading = "OpenMP";
#else
const char* const kThreading = "std::thread";
#endif

void Team::share(int64_t count, const void* task, Call call) {
  if (!open_ || count < 2) {
    for (int64_t index = 0; index < count; ++index) call(task, index);
    return;
  }
  task_ = task, call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  const int64_t threads = ranges_.size();
  for (int64_t thread = 0, first = 0; thread < threads; ++thread) {
    const int64_t end = ranges_[thread].end = count * (thread + 1) / threads;
    ranges_[thread].unclaimed.store(end - std::exchange(first, end), std::memory_order_release);
  }
  take_tasks(owner_);
  for (Backoff backoff; unfinished_.load(std::memory_order_acquire) > 0;) backoff.wait();
}

bool Team::take_tasks(int thread) {
  if (unfinished_.load(std::memory_order_relaxed) == 0) return false;
  int64_t taken = 0;
  for (size_t turn = 0; turn < ranges_.size(); ++turn) {
    Range& range = ranges_[(thread + turn) % ranges_.size()];
    // A claim keeps its loop alive, so the fields read after one are those of that loop.
    for (int64_t left; range.unclaimed.load(std::memory_order_relaxed) > 0 &&
                       (left = range.unclaimed.fetch_sub(1, std::memory_order_acquire)) > 0;
         ++taken) {
      call_(task_, range.end - left);
    }
  }
  if (taken) unfinished_.fetch_sub(taken, std::memory_order_release);
  return taken > 0;
}

// A run of jobs, largest first, with an arena for each of the first few. Whoever starts one of
// those keeps its arena, which every later job fits in.
class Wave {
 public:
  Wave(const std::vector<Job>& jobs, const int64_t* first, const int64_t* last, int threads)
      : jobs_(jobs), order_(first), threads_(threads) {
    const int64_t largest = jobs[*first].scratch;
    const int64_t* job = first;
    do {
      offsets_.push_back(scratch_);
      scratch_ += jobs[*job++].scratch;
    } while (job < last && job - first < threads &&
             scratch_ + jobs[*job].scratch <= threads * kWorkspacePerThread);
    // Where memory limits the owners, much smaller jobs wait for a wave with more of them.
    if (job - first < threads) {
      last = std::find_if(job, last, [&](int64_t i) { return jobs[i].scratch < largest / 2; });
    }
    size_ = last - first;
  }

  int64_t size() const { return size_; }
  int64_t scratch() const { return scratch_; }

  void run(char* memory, const std::function<void(int64_t, Team&, Arena)>& run_job) const {
    const int64_t owners = offsets_.size();
    std::vector<Team> teams(owners);
    for (Team& team : teams) {
      team.ranges_ = std::vector<Team::Range>(threads_);
      team.share_of_threads_ = int(threads_ / owners);
    }
    std::atomic<int64_t> seats{0}, next{owners}, unfinished{size_};
    on_threads(threads_, [&](int thread) {
      [[maybe_unused]] const FlushToZero flush;
      // A thread takes a second seat only if OpenMP granted fewer threads than were asked for.
      for (int64_t seat; (seat = seats++) < owners;) {
        teams[seat].owner_ = thread;
        for (int64_t place = seat; place < size_; place = next++) {
          teams[seat].open_ = threads_ > 1 && worth_sharing(jobs_[order_[place]]);
          run_job(order_[place], teams[seat], Arena(memory ? memory + offsets_[seat] : nullptr));
          --unfinished;
        }
      }
      for (Backoff backoff; unfinished > 0; backoff.wait()) {
        for (int64_t turn = 0; turn < owners; ++turn) {
          if (teams[(thread + turn) % owners].take_tasks(thread)) backoff = {};
        }
      }
    });
  }

 private:
  const std::vector<Job>& jobs_;
  const int64_t* order_;
  int threads_;
  int64_t size_ = 0, scratch_ = 0;
  std::vector<int64_t> offsets_;
};

void run_jobs(const std::vector<Job>& jobs, int threads,
              const std::function<void(int64_t, Team&, Arena)>& run) {
  std::vector<int64_t> order(jobs.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int64_t i, int64_t j) {
    return std::pair(jobs[i].scratch, jobs[i].work) > std::pair(jobs[j].scratch, jobs[j].work);
  });
  double work = 0;
  for (const Job& job : jobs) work += job.work;
  // All or one: libgomp ends and restarts threads whenever a team's size changes.
  if (work < kWorthWaking || (jobs.size() == 1 && !worth_sharing(jobs[0]))) threads = 1;

  std::vector<Wave> waves;
  int64_t scratch = 0;
  for (const int64_t *job = order.data(), *end = job + order.size(); job < end;) {
    waves.emplace_back(jobs, job, end, threads);
    job += waves.back().size();
    scratch = std::max(scratch, waves.back().scratch());
  }
  static thread_local Workspace workspace;
  char* memory = workspace.reserve(scratch);
  for (const Wave& wave : waves) wave.run(memory, run);
  if (scratch > threads * kWorkspacePerThread) workspace.release();
}

}  // namespace rg
