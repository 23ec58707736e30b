#include "base/bytes.h"
#include "device/cuda/kernel_module.h"
#include "device/training_kernels.h"
#include "overspill/error.h"

namespace overspill {
namespace {

class CudaTrainingKernels final : public TrainingKernels {
 public:
  explicit CudaTrainingKernels(int ordinal) : context_(ordinal) {}

  void normalize(Stream stream, DType dtype, std::size_t rows, SoftmaxArgs args) override {
    void* argument = &args;
    module_.launch(normalize_, dtype, rows, handle_of(stream), &argument);
  }

  void differentiate(Stream stream, DType dtype, std::size_t rows, SoftmaxArgs args) override {
    void* argument = &args;
    module_.launch(differentiate_, dtype, rows, handle_of(stream), &argument);
  }

  void gate(Stream stream, DType dtype, GateArgs args) override {
    for (const void* rows : {args.inputs, static_cast<const void*>(args.outputs)}) {
      if (reinterpret_cast<std::uintptr_t>(rows) % 16 != 0)
        throw Error("a gate's rows are not aligned");
    }
    void* argument = &args;
    const std::size_t blocks =
        ceil_div(args.rows, KernelModule::kThreadsPerBlock / element::kGateLanes);
    module_.launch(gate_, dtype, blocks, handle_of(stream), &argument);
  }

 private:
  CudaContext context_;
  KernelModule module_{context_};
  KernelModule::Family normalize_ = module_.find("normalize");
  KernelModule::Family differentiate_ = module_.find("differentiate");
  KernelModule::Family gate_ = module_.find("gate");
};

}  // namespace

std::unique_ptr<TrainingKernels> open_cuda_training_kernels(int ordinal) {
  return std::make_unique<CudaTrainingKernels>(ordinal);
}

}  // namespace overspill
