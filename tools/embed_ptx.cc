// Compiles a CUDA source to PTX with NVRTC and writes it as C++ strings, so that building needs
// no CUDA toolkit. Usage: embed_ptx SOURCE INCLUDE_FOLDER OUTPUT

#include <nvrtc.h>

#include <array>
#include <fstream>
#include <iostream>
#include <optional>
#include <sstream>
#include <string>

namespace {

std::optional<std::string> compile(const char* path, const char* folder, const char* architecture) {
  std::ostringstream source;
  source << std::ifstream(path).rdbuf();
  const std::string include = std::string("-I") + folder;
  // Without fused multiply-add the GPU rounds exactly as the CPU does.
  const std::array options{architecture, "-std=c++20", "--fmad=false", "-default-device",
                           include.c_str()};

  nvrtcProgram program = nullptr;
  std::size_t size = 0;
  nvrtcCreateProgram(&program, source.str().c_str(), path, 0, nullptr, nullptr);
  if (nvrtcCompileProgram(program, options.size(), options.data()) != NVRTC_SUCCESS) {
    nvrtcGetProgramLogSize(program, &size);
    std::string log(size, '\0');
    nvrtcGetProgramLog(program, log.data());
    std::cerr << log << '\n';
    return std::nullopt;
  }
  nvrtcGetPTXSize(program, &size);
  std::string ptx(size, '\0');
  nvrtcGetPTX(program, ptx.data());
  nvrtcDestroyProgram(&program);
  ptx.pop_back();  // The size counts the final null.
  return ptx;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) {
    std::cerr << "usage: embed_ptx SOURCE INCLUDE_FOLDER OUTPUT\n";
    return 2;
  }
  int major = 0;
  int minor = 0;
  nvrtcVersion(&major, &minor);
  // The driver compiles for the card at hand. Quantized products are far faster with the dot
  // product of 6.1, so older cards get a copy of their own, if this version still takes them.
  const auto ptx = compile(argv[1], argv[2], major >= 13 ? "-arch=compute_75" : "-arch=compute_61");
  const auto older = major >= 13 ? std::string() : compile(argv[1], argv[2], "-arch=compute_52");
  if (!ptx || !older) return 1;

  std::ofstream output(argv[3]);
  output << "namespace overspill {\nextern const char* const kKernelsPtx = R\"ptx(" << *ptx
         << ")ptx\";\nextern const char* const kOlderKernelsPtx = R\"ptx(" << *older
         << ")ptx\";\n}\n";
  return output.flush() ? 0 : 1;
}
