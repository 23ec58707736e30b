execute_process(
  COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NB_SUPPRESS_WARNINGS
  checkpoints.cc
  checksums.cc
  decoding.cc
  dlpack.cc
  encodings.cc
  experts.cc
  gguf.cc
  kv_cache.cc
  layer_work.cc
  training_kernels.cc
  model.cc
  module.cc
  patterns.cc
  placement.cc
  planning.cc
  pool.cc
  saves.cc
  splitting.cc)
set_target_properties(_native PROPERTIES UNITY_BUILD ${OVERSPILL_UNITY} UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(_native PRIVATE ../src)
target_link_libraries(_native PRIVATE overspill)
install(TARGETS _native LIBRARY DESTINATION overspill)
