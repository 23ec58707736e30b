#include "base/system.h"
#include "kernels/cpu_kernels.h"
#include "overspill/error.h"

namespace overspill {

namespace baseline {
extern const CpuKernels kKernels;
}
#ifdef __x86_64__
namespace avx2 {
extern const CpuKernels kKernels;
}
namespace avx512 {
extern const CpuKernels kKernels;
}
#endif

std::vector<const CpuKernels*> supported_cpu_kernels() {
  std::vector<const CpuKernels*> targets;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512vnni")) {
    targets.push_back(&avx512::kKernels);
  }
  // Every processor with these two has F16C, for which not every compiler can ask.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    targets.push_back(&avx2::kKernels);
  }
#endif
  targets.push_back(&baseline::kKernels);
  return targets;
}

const CpuKernels& select_cpu_kernels() {
  const std::string wanted = environment("OVERSPILL_SIMD");
  std::string names;
  for (const CpuKernels* target : supported_cpu_kernels()) {
    if (wanted.empty() || wanted == target->name) return *target;
    names += std::string(" ") + target->name;
  }
  throw Error("OVERSPILL_SIMD is '" + wanted + "', but this processor supports only:" + names);
}

}  // namespace overspill
