# Configured by ./run, which passes the simulated driver and the directories of the CUDA headers.
add_executable(native_tests driver_declarations.cpp engine_test.cpp)
target_include_directories(native_tests PRIVATE ../fuzz)
target_include_directories(native_tests SYSTEM PRIVATE ${CUDA_HEADERS})
target_link_libraries(native_tests PRIVATE engine ${CUDASIM_LIBRARY})
