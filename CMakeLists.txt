# Builds the examples without the plugin. `pytest --sanitize=TOOL native_fixtures/NAME` builds its own copy of one.
cmake_minimum_required(VERSION 3.18)
project(native_fixtures C CXX)
enable_testing()

foreach(example boost_error_string go_runtime_fatal heap_corruption orphan_port stats_string_race)
  add_subdirectory(native_fixtures/${example})
endforeach()

# This one is a setuptools project, as most extensions are, and has no CMake files of its own.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
Python_add_library(wordtable MODULE WITH_SOABI native_fixtures/memory_errors/src/wordtable.c)
Python_add_library(wordtable_fixed MODULE WITH_SOABI native_fixtures/memory_errors/src/wordtable_fixed.c)
