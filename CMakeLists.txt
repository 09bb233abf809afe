cmake_minimum_required(VERSION 3.24)
project(lightning_cudatime LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

pybind11_add_module(_core
  csrc/clocks/cuda_clock.cpp
  csrc/clocks/driver.cpp
  csrc/clocks/platform_$<IF:$<PLATFORM_ID:Windows>,windows,posix>.cpp
  csrc/marks/recorder.cpp
  csrc/python/bindings.cpp
  csrc/statistics/history.cpp
  csrc/statistics/iteration_log.cpp
)
target_include_directories(_core PRIVATE csrc)
target_compile_features(_core PRIVATE cxx_std_17)
target_link_libraries(_core PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)
if(NOT MSVC)
  target_compile_options(_core PRIVATE -Wall -Wextra -Wpedantic -Wconversion -Wshadow)
endif()
install(TARGETS _core LIBRARY DESTINATION .)
