cmake_minimum_required(VERSION 3.22)
project(overspill LANGUAGES CXX)

option(OVERSPILL_TESTS "Build the C++ tests" OFF)
option(OVERSPILL_BENCHMARKS "Build the C++ benchmarks" OFF)
option(OVERSPILL_PYTHON "Build the Python extension" OFF)
option(OVERSPILL_CUDA "Support NVIDIA GPUs if cuda.h and NVRTC are found" ON)
option(OVERSPILL_UNITY "Compile sources in batches" ON)
set(OVERSPILL_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(OVERSPILL_SANITIZE)
  add_compile_options(-fsanitize=${OVERSPILL_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${OVERSPILL_SANITIZE})
endif()

find_package(Threads REQUIRED)
if(OVERSPILL_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
endif()

add_library(overspill STATIC
  src/base/bytes.cc
  src/base/checksum.cc
  src/base/done.cc
  src/base/libraries.cc
  src/base/system.cc
  src/base/workers.cc
  src/checkpoint/checkpoint_file.cc
  src/checkpoint/sections.cc
  src/device/cards.cc
  src/device/gpu_peak.cc
  src/device/processors.cc
  src/engine/activations.cc
  src/engine/booking.cc
  src/engine/budgeter.cc
  src/engine/checkpoints.cc
  src/engine/decoder.cc
  src/engine/gradients.cc
  src/engine/kv_cache.cc
  src/engine/leaseholders.cc
  src/engine/member.cc
  src/engine/model.cc
  src/engine/optimizer.cc
  src/engine/pack_trial.cc
  src/engine/permit.cc
  src/engine/pool.cc
  src/engine/pool_core.cc
  src/engine/records.cc
  src/engine/reporter.cc
  src/engine/splitter.cc
  src/engine/tensor_store.cc
  src/engine/tiers.cc
  src/engine/tiers_blueprint.cc
  src/engine/weights.cc
  src/formats/encoding.cc
  src/formats/matrix_form.cc
  src/gguf/cursor.cc
  src/gguf/header.cc
  src/gguf/metadata.cc
  src/io/backend.cc
  src/io/disk_queue.cc
  src/io/file.cc
  src/io/folders.cc
  src/io/page_ledger.cc
  src/io/pending_file.cc
  src/io/pending_folder.cc
  src/io/scratch.cc
  src/io/thread_backend.cc
  src/io/uring_backend.cc
  src/kernels/cpu_dispatch.cc
  src/kernels/encoded.cc
  src/kernels/gpu_rows.cc
  src/kernels/layer_work.cc
  src/kernels/neuron_products.cc
  src/kernels/nibble_packing.cc
  src/kernels/row_products.cc
  src/kernels/spread.cc
  src/kv/attention.cc
  src/kv/pages.cc
  src/kv/pages_sheets.cc
  src/kv/prefix_tree.cc
  src/kv/room.cc
  src/kv/sequences.cc
  src/memory/allocator.cc
  src/memory/page_sweeper.cc
  src/memory/ram_watch.cc
  src/memory/resident_set.cc
  src/memory/staging_buffers.cc
  src/memory/window.cc
  src/optim/updater.cc
  src/placement/arrangement.cc
  src/placement/budget.cc
  src/placement/decoding_placement.cc
  src/placement/forecast.cc
  src/placement/gpu_claim.cc
  src/placement/placement.cc
  src/placement/ram_claim.cc
  src/placement/sparse_choice.cc
  src/placement/tiling.cc
  src/predict/cost.cc
  src/predict/cost_memory.cc
  src/predict/cost_time.cc
  src/predict/probe.cc
  src/records/experts.cc
  src/records/neurons.cc
  src/records/pack_reader.cc
  src/records/record_cache.cc
  src/records/record_cache_in_place.cc
  src/records/shelf.cc
  src/records/stack_reader.cc
  src/split/carrier.cc
  src/split/crew.cc
  src/split/guesses.cc
  src/split/host_part.cc
  src/split/neuron_part.cc
  src/split/server.cc
  src/split/server_answers.cc
  src/split/server_guesses.cc
  src/split/server_neurons.cc
  src/store/activation_pieces.cc
  src/store/link_pacer.cc
  src/store/mover.cc
  src/store/mover_sources.cc
  src/store/snapshot.cc
  src/store/stall_meter.cc
  src/store/store.cc
  src/store/store_homes.cc
  src/store/store_reservations.cc
  src/trace/diagnosis.cc
  src/trace/recorder.cc
  src/trace/timeline.cc
  src/trace/watch.cc)
add_library(overspill::overspill ALIAS overspill)
# Most of the compile time is the standard headers, which this way are read once for a batch.
set_target_properties(overspill PROPERTIES UNITY_BUILD ${OVERSPILL_UNITY} UNITY_BUILD_BATCH_SIZE 13)
target_include_directories(overspill
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> PRIVATE src)
target_compile_options(overspill PRIVATE -Wall -Wextra -ffp-contract=off)
target_link_libraries(overspill PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

include(cmake/CpuKernels.cmake)
include(cmake/Uring.cmake)
include(cmake/Cuda.cmake)
# A wheel holds only the extension.
if(NOT SKBUILD)
  include(cmake/Install.cmake)
endif()

if(OVERSPILL_PYTHON)
  add_subdirectory(bindings)
endif()
if(OVERSPILL_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
if(OVERSPILL_BENCHMARKS)
  add_subdirectory(benchmarks)
endif()
