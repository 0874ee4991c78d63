cmake_minimum_required(VERSION 3.18)
project(convprim LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -Wno-psabi)
include_directories(${PROJECT_SOURCE_DIR})
find_package(Threads REQUIRED)

set(CONVPRIM_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")
if(CONVPRIM_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=${CONVPRIM_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${CONVPRIM_SANITIZE})
endif()

function(add_backend_library name folder)
  add_library(${name} SHARED ${ARGN})
  target_link_libraries(${name} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  # Worker threads and fork handlers outlive a dlclose.
  target_link_options(${name} PRIVATE "LINKER:-z,nodelete")
  install(TARGETS ${name} LIBRARY DESTINATION convprim/${folder})
  # CMake compares install times to the second, so a quick edit would leave the old library in place.
  add_custom_command(TARGET ${name} POST_BUILD COMMAND ${CMAKE_COMMAND} -E rm -f
                     "${CMAKE_INSTALL_PREFIX}/convprim/${folder}/$<TARGET_FILE_NAME:${name}>")
endfunction()

add_backend_library(convprim_cpu cpu cpu/src/library.cpp cpu/src/thread_pool.cpp cpu/src/signals.cpp cpu/src/blas.cpp)
add_backend_library(convprim_cuda gpu gpu/src/library.cpp gpu/src/driver.cpp gpu/src/reorder.cpp gpu/src/simt.cpp
                    gpu/src/sm80.cpp gpu/src/sm90.cpp gpu/src/tensor_map.cpp gpu/src/direct.cpp gpu/src/boxes.cpp
                    gpu/src/filter.cpp gpu/src/bias_gradient.cpp gpu/src/weights.cpp gpu/src/weights_reduce.cpp)

# The CPU kernels are built once per instruction set, each time in a namespace of that name.
function(add_cpu_kernels isa)
  set(files entry bias_gradient epilogue post_ops requantise results
      gemm_forward gemm_backward_data gemm_backward_weights gemm_weights im2col matrix
      direct_image direct_weights nine_taps nine_tap_weights panels patch row_products rows_image rows_weights
      sliding_image spans spread tiles weight_sums winograd winograd_image winograd_weights)
  list(TRANSFORM files REPLACE ".+" "cpu/src/kernels/\\0.cpp")
  add_library(kernels_${isa} OBJECT ${files})
  target_compile_definitions(kernels_${isa} PRIVATE CP_ISA=${isa})
  target_compile_options(kernels_${isa} PRIVATE -fno-math-errno ${ARGN})
  target_link_libraries(convprim_cpu PRIVATE kernels_${isa})
endfunction()

# At -O3 the microkernel's loops are copied for special cases that never occur, which slows its start.
set_source_files_properties(cpu/src/kernels/tiles.cpp cpu/src/kernels/sliding_image.cpp
                            cpu/src/kernels/rows_image.cpp cpu/src/kernels/rows_weights.cpp
                            cpu/src/kernels/row_products.cpp cpu/src/kernels/nine_taps.cpp
                            PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O2>)
add_cpu_kernels(generic)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_kernels(avx2 -mavx2 -mfma -mf16c)
  add_cpu_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
endif()
