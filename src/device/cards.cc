#include "device/cards.h"

#include <dlfcn.h>

#include <array>
#include <fstream>

#include "device/library_call.h"

namespace overspill {
namespace {

namespace fs = std::filesystem;

std::string describe_by_driver(void* driver) {
  constexpr int kStubLibrary = 34;
  constexpr int kNoDevice = 100;
  const int started = call_in(driver, "cuInit", 0U);
  if (started == kNoDevice || started == kStubLibrary) return "";
  if (started != 0) {
    return "an NVIDIA card whose driver fails with CUDA error " + std::to_string(started);
  }
  int version = 0;
  int device = 0;
  std::array<char, 256> name{"NVIDIA card"};
  call_in(driver, "cuDriverGetVersion", &version);
  call_in(driver, "cuDeviceGet", &device, 0);
  call_in(driver, "cuDeviceGetName", name.data(), static_cast<int>(name.size()), device);
  return std::string("the ") + name.data() + ", whose driver runs CUDA up to " +
         std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

bool has_card_of(const fs::path& root, const std::string& vendor) {
  const auto word_in = [](const fs::path& path) {
    std::string word;
    std::ifstream(path) >> word;
    return word;
  };
  std::error_code error;
  for (fs::directory_iterator entry(root / "sys/bus/pci/devices", error), end;
       !error && entry != end; entry.increment(error)) {
    const std::string kind = word_in(entry->path() / "class");
    const bool computes = kind.starts_with("0x03") || kind.starts_with("0x12");
    if (computes && word_in(entry->path() / "vendor") == vendor) return true;
  }
  return false;
}

}  // namespace

std::string describe_card(const fs::path& root) {
  if (void* driver = dlopen("libcuda.so.1", RTLD_NOW)) {
    if (std::string found = describe_by_driver(driver); !found.empty()) return found;
  } else if (has_card_of(root, "0x10de")) {
    return "an NVIDIA card with no driver that this process can load (libcuda.so.1)";
  }
  std::error_code ignored;
  return has_card_of(root, "0x1002") && fs::exists(root / "dev/kfd", ignored) ? "an AMD card" : "";
}

}  // namespace overspill
