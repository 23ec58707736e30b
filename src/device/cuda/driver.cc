#include "device/cuda/driver.h"

#include <dlfcn.h>

#include <string>

#include "overspill/error.h"

namespace overspill {
namespace {

template <typename Function>
void find_symbol(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (function == nullptr) {
    throw Error(std::string("the NVIDIA driver lacks ") + name + ". Update the driver.");
  }
}

CudaDriver load_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) {
    throw Error("cannot load the NVIDIA driver (libcuda.so.1). Install it, or set device to cpu.");
  }
  CudaDriver driver;
#define OVERSPILL_TEXT(expanded) #expanded
#define OVERSPILL_FIND(function) find_symbol(library, OVERSPILL_TEXT(function), driver.function);
  OVERSPILL_CUDA_FUNCTIONS(OVERSPILL_FIND)
  driver.check(driver.cuInit(0), "start CUDA");
  return driver;
}

}  // namespace

const CudaDriver& CudaDriver::get() {
  static const CudaDriver driver = load_driver();
  return driver;
}

void CudaDriver::check(CUresult result, const char* action) const {
  if (result == CUDA_SUCCESS) return;
  const char* text = nullptr;
  cuGetErrorString(result, &text);
  throw Error(std::string("cannot ") + action + ": " +
              (text != nullptr ? text : "unknown CUDA error") + " (CUDA error " +
              std::to_string(result) + ")");
}

}  // namespace overspill
