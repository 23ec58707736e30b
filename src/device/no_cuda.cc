#include "device/gpu.h"
#include "device/training_kernels.h"
#include "overspill/error.h"

namespace overspill {

std::unique_ptr<Gpu> open_cuda_gpu(int /*ordinal*/) {
  throw Error(
      "overspill was built without GPU support, because neither NVIDIA's wheels nor a CUDA toolkit "
      "were found. Reinstall it with pip's build isolation on, or set device to cpu.");
}

std::unique_ptr<TrainingKernels> open_cuda_training_kernels(int /*ordinal*/) { return nullptr; }

}  // namespace overspill
