cmake_minimum_required(VERSION 3.22)
project(stream_layers LANGUAGES CXX)

find_package(overspill 0.1 REQUIRED)

add_executable(stream_layers stream_layers.cc)
target_link_libraries(stream_layers PRIVATE overspill::overspill)
