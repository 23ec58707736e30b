foreach(program reporting/counter_costs training/adamw_rate transfers/disk_rate)
  get_filename_component(name ${program} NAME)
  add_executable(${name} ${program}.cc)
  target_include_directories(${name} PRIVATE . ../src)
  target_link_libraries(${name} PRIVATE overspill)
endforeach()
# The loop that the kernel is compared with gets the best code for this machine.
target_compile_options(adamw_rate PRIVATE -O3 -march=native -fopenmp-simd)
