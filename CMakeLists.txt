# Builds the examples without the plugin. `pytest --sanitize=TOOL native_fixtures/NAME` builds its own copy of one.
cmake_minimum_required(VERSION 3.18)
project(native_fixtures C CXX)
enable_testing()

find_package(Boost QUIET)
find_program(GO go)
foreach(framework GTest Catch2 doctest boost_unit_test_framework)
  find_package(${framework} QUIET)
endforeach()

# The further arguments name variables that are true if what the example needs is installed.
function(add_example name)
  foreach(need ${ARGN})
    if(NOT ${need})
      message(WARNING "Leaving out ${name}: ${need} is not set. scripts/setup test installs what it needs.")
      return()
    endif()
  endforeach()
  add_subdirectory(native_fixtures/${name})
endfunction()

add_example(boost_error_string Boost_FOUND)
add_example(frameworks GTest_FOUND Catch2_FOUND doctest_FOUND boost_unit_test_framework_FOUND)
add_example(go_runtime_fatal GO)
add_example(heap_corruption)
add_example(orphan_port)
add_example(stats_string_race)

# This one is a setuptools project, as most extensions are, and has no CMake files of its own.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
Python_add_library(wordtable MODULE WITH_SOABI native_fixtures/memory_errors/src/wordtable.c)
Python_add_library(wordtable_fixed MODULE WITH_SOABI native_fixtures/memory_errors/src/wordtable_fixed.c)
