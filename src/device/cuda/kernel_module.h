#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <vector>

#include "base/types.h"
#include "device/cuda/context.h"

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

 private:
  const CudaContext& context_;
  CUmodule module_;
};

}  // namespace overspill
