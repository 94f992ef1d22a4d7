cmake_minimum_required(VERSION 3.18)
project(heap_corruption C)

find_package(Threads REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

foreach(form broken fixed)
  set(module scheduler_${form})
  Python_add_library(${module} MODULE WITH_SOABI src/scheduler.c)
  target_compile_definitions(${module} PRIVATE MODULE_NAME="${module}" MODULE_INIT=PyInit_${module})
  target_link_libraries(${module} PRIVATE Threads::Threads)
endforeach()
target_compile_definitions(scheduler_fixed PRIVATE FIXED)
