#include "kernels/spread.h"

#include <dlfcn.h>

#include <atomic>

namespace overspill {

void run_tasks(Workers& threads, std::size_t count, const std::function<void(std::size_t)>& task) {
  using Parallel = void (*)(void (*)(void*), void* argument, unsigned threads, unsigned flags);
  static const auto parallel = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  if (parallel == nullptr || count < 2) return threads.parallel_for(count, task);
  std::atomic<std::size_t> next = 0;
  auto take_tasks = [&] {
    for (std::size_t index = next++; index < count; index = next++) task(index);
  };
  parallel([](void* take) { (*static_cast<decltype(take_tasks)*>(take))(); }, &take_tasks, 0, 0);
}

}  // namespace overspill
