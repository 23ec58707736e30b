#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "base/types.h"
#include "device/cuda/context.h"
#include "kernels/together.h"

namespace overspill {

// NOLINTNEXTLINE(performance-no-int-to-ptr): the handle crosses the public interface as a number.
inline CUstream handle_of(Stream stream) { return reinterpret_cast<CUstream>(stream); }
inline CUdeviceptr address_of(const std::byte* data) { return reinterpret_cast<CUdeviceptr>(data); }

// The kernels of gpu_kernels.cu, loaded into a context that must outlive this.
class KernelModule {
 public:
  static constexpr std::size_t kThreadsPerBlock = 256;
  using Family = std::array<CUfunction, 3>;  // By DType.

  explicit KernelModule(CudaContext& context);

  [[nodiscard]] CUfunction find_one(const std::string& name) const;
  [[nodiscard]] Family find(const std::string& name) const;
  [[nodiscard]] std::vector<CUfunction> find_by_encoding(const std::string& name) const;
  void launch(CUfunction kernel, std::size_t blocks, CUstream stream, void** arguments) const;
  void launch(const Family& kernel, DType dtype, std::size_t blocks, CUstream stream,
              void** arguments) const;

  // Each has its arguments and its number of blocks.
  template <typename Args>
  using Calls = std::vector<std::pair<Args, std::size_t>>;
  // For a kernel that takes element::Together.
  template <typename Args>
  void launch_together(CUfunction kernel, const Calls<Args>& calls, CUstream stream) const {
    element::Together<Args> together{};
    for (std::size_t first = 0; first < calls.size();
         first += element::Together<Args>::kMostCalls) {
      std::size_t blocks = 0;
      for (std::size_t i = 0; i < element::Together<Args>::kMostCalls; ++i) {
        together.first_blocks[i] = static_cast<element::U32>(blocks);
        if (first + i >= calls.size()) continue;
        together.calls[i] = calls[first + i].first;
        blocks += calls[first + i].second;
      }
      void* argument = &together;
      launch(kernel, blocks, stream, &argument);
    }
  }

 private:
  const CudaContext& context_;
  CUmodule module_;
};

}  // namespace overspill
