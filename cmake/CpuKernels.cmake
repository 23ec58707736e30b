# Compiles the kernels for an instruction set. Contraction is off so that every target
# rounds alike; the two -fno options change no result, and let the loops vectorise.
function(overspill_cpu_target name)
  add_library(kernels_${name} OBJECT src/kernels/cpu_rows.cc src/kernels/cpu_target.cc)
  target_include_directories(kernels_${name} PRIVATE include src)
  target_compile_definitions(kernels_${name} PRIVATE OVERSPILL_TARGET=${name})
  target_compile_options(kernels_${name} PRIVATE
    -O3 -Wall -Wextra -fopenmp-simd -ffp-contract=off -fno-math-errno -fno-trapping-math ${ARGN})
  target_sources(overspill PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

# Unrolled, with a check at each step, the formats' kernels would take most of the build's time.
if(OVERSPILL_SANITIZE)
  set_source_files_properties(src/kernels/cpu_rows.cc PROPERTIES COMPILE_OPTIONS -O0)
endif()

overspill_cpu_target(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  overspill_cpu_target(avx2 -mavx2 -mfma -mf16c)
  overspill_cpu_target(avx512
    -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni
    -mprefer-vector-width=512)
endif()
