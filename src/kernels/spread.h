#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>

#include "base/bytes.h"
#include "base/workers.h"

namespace overspill {

// As `threads.parallel_for`. But PyTorch's OpenMP threads spin between its operators, and would
// take turns with ours, so where the process has OpenMP its threads do the work. `task` must not
// throw.
void run_tasks(Workers& threads, std::size_t count, const std::function<void(std::size_t)>& task);

// How many indices make a task that is worth another thread, if each has this many elements.
inline std::size_t indices_per_task(std::size_t elements) {
  return ceil_div(64 * kKiB, std::max<std::size_t>(elements, 1));
}

// Calls `body` for each index below `count`, each of which takes about `elements` of work.
template <typename Body>
void spread(Workers& threads, std::size_t count, std::size_t elements, const Body& body) {
  const std::size_t step = indices_per_task(elements);
  run_tasks(threads, ceil_div(count, step), [&](std::size_t task) {
    for (std::size_t i = task * step; i < std::min(count, (task + 1) * step); ++i) body(i);
  });
}

}  // namespace overspill
