cmake_minimum_required(VERSION 3.18)
project(stats_string_race CXX)

set(CMAKE_CXX_STANDARD 14)
find_package(Threads REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

foreach(form broken fixed)
  Python_add_library(stats_${form} MODULE WITH_SOABI src/stats.cpp)
  target_compile_definitions(stats_${form} PRIVATE MODULE_NAME="stats_${form}" MODULE_INIT=PyInit_stats_${form})
  target_link_libraries(stats_${form} PRIVATE Threads::Threads)
endforeach()
target_compile_definitions(stats_fixed PRIVATE FIXED)
