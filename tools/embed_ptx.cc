// Compiles a CUDA source to PTX with NVRTC and writes it as a C++ string, so that building needs
// no CUDA toolkit. Usage: embed_ptx SOURCE INCLUDE_FOLDER OUTPUT

#include <nvrtc.h>

#include <array>
#include <fstream>
#include <iostream>
#include <sstream>
#include <string>

int main(int argc, char** argv) {
  if (argc != 4) {
    std::cerr << "usage: embed_ptx SOURCE INCLUDE_FOLDER OUTPUT\n";
    return 2;
  }
  std::ostringstream source;
  source << std::ifstream(argv[1]).rdbuf();

  int major = 0;
  int minor = 0;
  nvrtcVersion(&major, &minor);
  const std::string include = std::string("-I") + argv[2];
  // The oldest architecture that each version takes; the driver compiles for the card at hand.
  // Without fused multiply-add the GPU rounds exactly as the CPU does.
  const std::array options{major >= 13 ? "-arch=compute_75" : "-arch=compute_52", "-std=c++20",
                           "--fmad=false", "-default-device", include.c_str()};

  nvrtcProgram program = nullptr;
  std::size_t size = 0;
  nvrtcCreateProgram(&program, source.str().c_str(), argv[1], 0, nullptr, nullptr);
  if (nvrtcCompileProgram(program, options.size(), options.data()) != NVRTC_SUCCESS) {
    nvrtcGetProgramLogSize(program, &size);
    std::string log(size, '\0');
    nvrtcGetProgramLog(program, log.data());
    std::cerr << log << '\n';
    return 1;
  }
  nvrtcGetPTXSize(program, &size);
  std::string ptx(size, '\0');
  nvrtcGetPTX(program, ptx.data());
  nvrtcDestroyProgram(&program);

  std::ofstream output(argv[3]);
  output << "namespace overspill {\nextern const char* const kKernelsPtx = R\"ptx(" << ptx.c_str()
         << ")ptx\";\n}\n";
  return output.flush() ? 0 : 1;
}
