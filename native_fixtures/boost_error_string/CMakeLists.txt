cmake_minimum_required(VERSION 3.18)
project(boost_error_string C CXX)

set(CMAKE_CXX_STANDARD 14)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Boost 1.69 REQUIRED)
find_package(Threads REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
enable_testing()

# g++ shares Boost's category objects across a whole process, so the form imported first would serve both.
add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fno-gnu-unique>)

foreach(form broken fixed)
  # Stands for libboost_system, which was a library with the compiler's default ABI up to Boost 1.68.
  add_library(socket_errors_${form} SHARED src/socket_errors.cpp)
  target_link_libraries(socket_errors_${form} PUBLIC Boost::headers)

  add_library(connection_${form} STATIC src/connection.cpp)
  target_link_libraries(connection_${form} PRIVATE socket_errors_${form} Threads::Threads)

  add_executable(daemon_${form} src/daemon.c)
  target_link_libraries(daemon_${form} PRIVATE connection_${form})
  add_test(NAME daemon_${form} COMMAND daemon_${form})

  Python_add_library(client_${form} MODULE WITH_SOABI src/client.c)
  target_compile_definitions(client_${form} PRIVATE MODULE_NAME="client_${form}" MODULE_INIT=PyInit_client_${form})
  target_link_libraries(client_${form} PRIVATE connection_${form})
endforeach()

# The bug. Nothing else differs between the two forms.
target_compile_definitions(connection_broken PRIVATE _GLIBCXX_USE_CXX11_ABI=0)
