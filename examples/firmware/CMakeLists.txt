# Runs a classifier on the Cortex-M4 of QEMU's mps2-an386 board. See docs/firmware.md.
#
#     cmake -S examples/firmware -B build/firmware -DMODEL=build/kws -DSAMPLE=sample.txt
#     cmake --build build/firmware --target run
cmake_minimum_required(VERSION 3.19)
set(CMAKE_TOOLCHAIN_FILE "${CMAKE_CURRENT_SOURCE_DIR}/cortex-m4.cmake")
project(firmware LANGUAGES C)

set(MODEL "" CACHE PATH "The folder of a model that was saved as a CMake library")
set(SAMPLE "" CACHE FILEPATH "One input, as numbers with commas between them")
if(NOT EXISTS "${MODEL}/CMakeLists.txt" OR NOT EXISTS "${MODEL}/report.json")
  message(FATAL_ERROR "Pass -DMODEL=<folder>, as `quantport compile --library cmake` writes it.")
endif()
if(NOT EXISTS "${SAMPLE}")
  message(FATAL_ERROR "Pass -DSAMPLE=<file>: one input, as numbers with commas between them.")
endif()

# Your own firmware knows its model's name. This one takes any, and fills it into main.c.
file(READ "${MODEL}/report.json" report)
string(JSON name GET "${report}" name)
string(TOUPPER ${name} NAME)
configure_file(main.c.in main.c @ONLY)
configure_file("${SAMPLE}" sample.inc COPYONLY)

set(${NAME}_SELF_TEST ON)
set(${NAME}_LAYER_HOOKS ON)
set(${NAME}_WEIGHTS_SECTION .weights)
add_subdirectory("${MODEL}" model)

set(linker_script "${CMAKE_CURRENT_SOURCE_DIR}/mps2-an386.ld")
add_executable(firmware "${CMAKE_CURRENT_BINARY_DIR}/main.c" mps2-an386.c)
set_target_properties(firmware PROPERTIES SUFFIX .elf LINK_DEPENDS "${linker_script}")
target_include_directories(firmware PRIVATE .)
target_link_libraries(firmware PRIVATE quantport::${name})
target_link_options(firmware PRIVATE
  -T "${linker_script}" -nostartfiles --specs=nano.specs --specs=nosys.specs -u _printf_float
  -Wl,--gc-sections,--print-memory-usage)

# With -icount, the board's clock follows the instructions and not the host, so timings repeat.
add_custom_target(run
  qemu-system-arm -machine mps2-an386 -display none -serial stdio -semihosting -icount shift=5
                  -kernel $<TARGET_FILE:firmware>
  USES_TERMINAL VERBATIM)
