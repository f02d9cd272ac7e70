cmake_minimum_required(VERSION 3.18)
project(fastmove LANGUAGES CXX)

option(FASTMOVE_WERROR "Treat warnings as errors" OFF)
option(FASTMOVE_EXTENSION "Build the Python extension" ON)
option(FASTMOVE_TESTS "Build the native tests in tests/native" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra $<$<BOOL:${FASTMOVE_WERROR}>:-Werror>)

find_package(Threads REQUIRED)

# The driver compiles the kernel from this text at run time.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS csrc/cuda/copy_rows.ptx)
file(READ csrc/cuda/copy_rows.ptx ptx)
file(CONFIGURE OUTPUT copy_rows_ptx.h @ONLY
  CONTENT "constexpr char kCopyRowsPtx[] = R\"ptx(@ptx@)ptx\";\n")

add_library(engine STATIC
  csrc/capture.cpp
  csrc/conversion.cpp
  csrc/copier.cpp
  csrc/cuda/driver.cpp
  csrc/cuda/handles.cpp
  csrc/kernel.cpp
  csrc/lanes.cpp
  csrc/mapped_file.cpp
  csrc/medium.cpp
  csrc/pages.cpp
  csrc/pipeline.cpp
  csrc/plan.cpp
  csrc/pool.cpp
  csrc/reader.cpp
  csrc/ring.cpp
  csrc/scan.cpp
  csrc/uploader.cpp
  csrc/writer.cpp)
target_include_directories(engine PUBLIC csrc PRIVATE ${PROJECT_BINARY_DIR})
target_compile_options(engine PRIVATE -Wconversion -Wshadow)
target_link_libraries(engine PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(engine PROPERTIES CXX_VISIBILITY_PRESET hidden)

if(FASTMOVE_EXTENSION)
  # fastmove/transfer/compiled.py computes the same hash, to notice a stale build in a checkout.
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cpp csrc/*.h csrc/*.ptx)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
  foreach(source IN LISTS sources)
    file(SHA256 ${source} digest)
    list(APPEND digests ${digest})
  endforeach()
  list(SORT digests)
  string(SHA256 source_hash "${digests}")

  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  Python_add_library(_core MODULE WITH_SOABI
    csrc/bare/allocate.cpp
    csrc/bare/reduce.cpp
    csrc/bindings.cpp)
  target_include_directories(_core SYSTEM PRIVATE ${PYBIND11_INCLUDE_DIR})
  target_compile_definitions(_core PRIVATE FASTMOVE_SOURCE_HASH="${source_hash}")
  target_link_libraries(_core PRIVATE engine)
  set_target_properties(_core PROPERTIES CXX_VISIBILITY_PRESET hidden)
endif()

if(FASTMOVE_TESTS)
  add_subdirectory(tests/native)
endif()
