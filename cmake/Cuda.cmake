# GPU support takes cuda.h and NVRTC to build, from NVIDIA's wheels or a toolkit, and only the
# driver to run.
set(cuda_roots "")
if(OVERSPILL_PYTHON)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import nvidia; print(';'.join(nvidia.__path__), end='')"
    OUTPUT_VARIABLE wheel_folders ERROR_QUIET)
  foreach(folder IN LISTS wheel_folders)
    list(APPEND cuda_roots ${folder}/cuda_runtime ${folder}/cuda_nvrtc ${folder}/cu13)
  endforeach()
endif()
list(APPEND cuda_roots $ENV{CUDA_HOME} /usr/local/cuda)

# Not cached: pip's build environment is a new folder each time.
find_path(cuda_include cuda.h HINTS ${cuda_roots} PATH_SUFFIXES include NO_CACHE)
find_path(nvrtc_include nvrtc.h HINTS ${cuda_roots} PATH_SUFFIXES include NO_CACHE)
find_library(nvrtc_library NAMES libnvrtc.so.12 libnvrtc.so.13 NAMES_PER_DIR
             HINTS ${cuda_roots} PATH_SUFFIXES lib lib64 NO_CACHE)

if(NOT (OVERSPILL_CUDA AND cuda_include AND nvrtc_include AND nvrtc_library))
  message(STATUS "overspill: no GPU support")
  target_sources(overspill PRIVATE src/device/no_cuda.cc)
  return()
endif()
message(STATUS "overspill: GPU kernels compiled by ${nvrtc_library}")

add_executable(embed_ptx tools/embed_ptx.cc)
target_include_directories(embed_ptx SYSTEM PRIVATE ${nvrtc_include})
target_link_libraries(embed_ptx PRIVATE ${nvrtc_library})

# NVRTC loads its built-ins from a second library beside it.
cmake_path(GET nvrtc_library PARENT_PATH nvrtc_folder)
set(ptx_source ${CMAKE_CURRENT_BINARY_DIR}/kernels_ptx.cc)
file(GLOB kernel_headers src/formats/*.h src/kernels/*.h src/kernels/*.cu)
add_custom_command(
  OUTPUT ${ptx_source}
  COMMAND ${CMAKE_COMMAND} -E env "LD_LIBRARY_PATH=${nvrtc_folder}:$ENV{LD_LIBRARY_PATH}"
          $<TARGET_FILE:embed_ptx> src/kernels/gpu_kernels.cu src ${ptx_source}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  DEPENDS embed_ptx src/kernels/gpu_kernels.cu src/base/portable.h ${kernel_headers}
  VERBATIM)
# It does not exist until the build has run, and the batches are linted without one.
set_source_files_properties(${ptx_source} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_sources(overspill PRIVATE
  src/device/cuda/context.cc src/device/cuda/cuda_gpu.cc src/device/cuda/cuda_training_kernels.cc
  src/device/cuda/driver.cc src/device/cuda/kernel_module.cc src/device/cuda/pinned_ranges.cc
  src/device/cuda/small_copies.cc ${ptx_source})
target_include_directories(overspill SYSTEM PRIVATE ${cuda_include})
