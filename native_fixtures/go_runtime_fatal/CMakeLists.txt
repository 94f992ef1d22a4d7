cmake_minimum_required(VERSION 3.18)
project(go_runtime_fatal C)

find_program(GO go REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

# Both forms are in one library, since a process cannot hold two Go runtimes.
set(library "${CMAKE_CURRENT_BINARY_DIR}/libframes.so")
add_custom_command(
  OUTPUT "${library}" "${CMAKE_CURRENT_BINARY_DIR}/libframes.h"
  COMMAND "${CMAKE_COMMAND}" -E env CGO_ENABLED=1 "${GO}" build -buildmode=c-shared -o "${library}" frames.go
  WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}/src"
  DEPENDS src/frames.go
  VERBATIM)

Python_add_library(vnc_driver MODULE WITH_SOABI src/driver.c "${CMAKE_CURRENT_BINARY_DIR}/libframes.h")
target_include_directories(vnc_driver PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(vnc_driver PRIVATE "${library}")
