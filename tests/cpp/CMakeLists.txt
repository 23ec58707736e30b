find_package(GTest REQUIRED)

add_executable(engine_tests
  fakes.cc
  gpu_threads.cc
  system_calls.cc
  budgeter_test.cc
  byte_moments_test.cc
  checksum_test.cc
  cost_test.cc
  disk_test.cc
  encoded_test.cc
  engine_test.cc
  fault_test.cc
  gate_test.cc
  gguf_test.cc
  gpu_claim_test.cc
  kernels_test.cc
  kv_test.cc
  link_pacer_test.cc
  pending_folder_test.cc
  plan_test.cc
  ranks_test.cc
  records_test.cc
  report_test.cc
  schedule_test.cc
  split_neurons_test.cc
  split_test.cc
  store_test.cc
  system_test.cc
  threads_test.cc
  tiling_test.cc
  training_test.cc)
target_include_directories(engine_tests PRIVATE ../../src)
# Each file has a namespace of its own, so that GoogleTest's headers can be read once for several.
set_target_properties(engine_tests PROPERTIES UNITY_BUILD ${OVERSPILL_UNITY} UNITY_BUILD_BATCH_SIZE 9)
target_compile_options(engine_tests PRIVATE
  -Wall -Wextra -ffp-contract=off $<$<CONFIG:Release>:-O1>)
target_link_libraries(engine_tests PRIVATE overspill GTest::gmock GTest::gtest_main)
foreach(call access fallocate fsync ioctl linkat pread pwrite rename symlink unlink)
  target_link_options(engine_tests PRIVATE LINKER:--wrap=${call})
endforeach()

include(GoogleTest)
gtest_discover_tests(engine_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 300)
