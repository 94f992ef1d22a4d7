cmake_minimum_required(VERSION 3.18)
project(frameworks C CXX)

set(CMAKE_CXX_STANDARD 14)
find_package(GTest REQUIRED)
find_package(Catch2 REQUIRED)
find_package(doctest REQUIRED)
find_package(Boost REQUIRED COMPONENTS unit_test_framework)
enable_testing()

add_library(words SHARED words.c)

function(add_suite name)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE words ${ARGN})
  add_test(NAME ${name} COMMAND ${name})
endfunction()

add_suite(with_googletest GTest::gtest_main)
add_suite(with_catch2 Catch2::Catch2WithMain)
add_suite(with_doctest doctest::doctest)
add_suite(with_boost Boost::unit_test_framework)
