cmake_minimum_required(VERSION 3.28)
project(shardkeep VERSION 0.1.0 LANGUAGES CXX)

option(SHARDKEEP_PYTHON "Build the Python extension" OFF)
option(SHARDKEEP_TESTS "Build the C++ tests" OFF)
option(SHARDKEEP_BENCHMARKS "Build the C++ benchmarks" OFF)
option(SHARDKEEP_FUZZ "Build the libFuzzer targets, with Clang" OFF)
option(SHARDKEEP_LARGE_UNITS "Compile several folders as one file: a quicker first build" OFF)
option(SHARDKEEP_WERROR "Treat warnings as errors" OFF)
option(SHARDKEEP_REQUIRE_NOTICES "Fail if the licence of a built-in library is not found" OFF)
set(SHARDKEEP_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()
if(SHARDKEEP_SANITIZE)
  add_compile_options(-fsanitize=${SHARDKEEP_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${SHARDKEEP_SANITIZE})
endif()

include(GNUInstallDirs)
include(cmake/dependencies.cmake)
include(cmake/guides.cmake)

# With SHARDKEEP_LARGE_UNITS, the folders that one pattern matches are compiled as one file. Names
# in their unnamed namespaces must therefore differ. Any other folder stays a file of its own.
set(large_units
    "src/(base|tensor|store|engine)/"
    "src/(guide|catalog|encoding|native|export)/"
    "src/formats/(megatron|deepspeed|paddle)/"
    "src/(formats|open)/"
    "src/(plan|run|node|agent|tools)/"
    "src/(comm|job|staging|commit|save|load|recovery|checkpointer|doctor)/")

function(shardkeep_target target)
  # Each folder is compiled as one file, as most of a file's time goes into the headers of
  # libraries. The kernels are not, since each has flags of its own.
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources EXCLUDE REGEX "src/kernels/")
  foreach(source ${sources})
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    foreach(pattern ${large_units})
      if(SHARDKEEP_LARGE_UNITS AND source MATCHES "/${pattern}")
        string(MAKE_C_IDENTIFIER ${pattern} group)
        break()
      endif()
    endforeach()
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()

  target_compile_options(${target} PRIVATE -Wall -Wextra -Wpedantic -Wconversion
                         -Wno-missing-field-initializers)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC 12 raises these inside its own headers, for strings and vector intrinsics.
    target_compile_options(${target} PRIVATE -Wno-restrict -Wno-maybe-uninitialized
                           -Wno-uninitialized)
  endif()
  set_target_properties(${target} PROPERTIES COMPILE_WARNING_AS_ERROR ${SHARDKEEP_WERROR})
endfunction()

# The core: every layer but the fronts.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER core_sources EXCLUDE REGEX "src/(api|binding|cli)/[^/]+$")
list(FILTER core_sources EXCLUDE REGEX "src/kernels/(portable|avx2|avx512|neon).cpp$")
set(kernel_sets src/kernels/portable.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND kernel_sets src/kernels/avx2.cpp src/kernels/avx512.cpp)
  set_source_files_properties(src/kernels/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(src/kernels/avx512.cpp PROPERTIES COMPILE_OPTIONS "-mavx512f;-mprfchw")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  list(APPEND kernel_sets src/kernels/neon.cpp)
  # GCC's notes on how releases before 10 passed arguments.
  add_compile_options(-Wno-psabi)
endif()
# XXH3 reads its input through vector types. All sets must round alike, so the compiler may fuse no
# multiplication with an addition.
set_property(SOURCE ${kernel_sets} APPEND PROPERTY COMPILE_OPTIONS -fno-strict-aliasing
                                                                   -ffp-contract=off)
add_library(shardkeep_core STATIC ${core_sources} ${kernel_sets})
target_include_directories(shardkeep_core PUBLIC src)
target_include_directories(shardkeep_core SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR}
                           ${DEFLATE_INCLUDE_DIR} ${RE2_INCLUDE_DIR} ${CMAKE_BINARY_DIR}/generated)
target_link_libraries(shardkeep_core PUBLIC ${FMT_LIBRARY} nlohmann_json::nlohmann_json
                      Threads::Threads)
target_link_libraries(shardkeep_core PRIVATE ${DEFLATE_LIBRARY} ${RE2_LIBRARY})
if(NOT SHARDKEEP_SANITIZE) # Clang's sanitizers are archives, and must export their malloc.
  target_link_options(shardkeep_core INTERFACE LINKER:--exclude-libs,ALL)
endif()
target_compile_definitions(shardkeep_core PUBLIC SHARDKEEP_VERSION="${PROJECT_VERSION}")
shardkeep_target(shardkeep_core)

# The commands, which the extension also has: for a URL, Python hosts the program.
file(GLOB command_sources CONFIGURE_DEPENDS src/cli/*.cpp)
list(FILTER command_sources EXCLUDE REGEX "/main.cpp$")
add_library(shardkeep_commands STATIC ${command_sources})
target_link_libraries(shardkeep_commands PUBLIC shardkeep_core PRIVATE CLI11::CLI11)
shardkeep_target(shardkeep_commands)

add_executable(shardkeep_program src/cli/main.cpp)
set_target_properties(shardkeep_program PROPERTIES OUTPUT_NAME shardkeep)
target_link_libraries(shardkeep_program PRIVATE shardkeep_commands)
shardkeep_target(shardkeep_program)

# The public library. It starts the program as its agent.
file(GLOB api_sources CONFIGURE_DEPENDS src/api/*.cpp)
add_library(shardkeep SHARED ${api_sources})
add_library(shardkeep::shardkeep ALIAS shardkeep)
add_dependencies(shardkeep shardkeep_program)
set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
set_target_properties(shardkeep PROPERTIES DEFINE_SYMBOL SHARDKEEP_BUILDING LINK_DEPENDS ${exports}
                      VERSION ${PROJECT_VERSION}
                      SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
file(RELATIVE_PATH to_programs ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_BINDIR})
target_compile_definitions(shardkeep PRIVATE SHARDKEEP_FROM_LIBRARY_TO_PROGRAMS="${to_programs}")
target_compile_features(shardkeep INTERFACE cxx_std_20)
target_include_directories(shardkeep PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(shardkeep PRIVATE shardkeep_core ${CMAKE_DL_LIBS})
target_link_options(shardkeep PRIVATE LINKER:--version-script=${exports})
shardkeep_target(shardkeep)

if(SHARDKEEP_PYTHON)
  # From Python 3.12 on, scikit-build-core names the component for the stable ABI.
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
               ${SKBUILD_SABI_COMPONENT})
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS src/binding/*.cpp)
  nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS ${binding_sources})
  target_link_libraries(_core PRIVATE shardkeep_commands)
  shardkeep_target(_core)
endif()

include(cmake/install.cmake)

if(SHARDKEEP_TESTS)
  file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
  add_executable(shardkeep_tests ${test_sources})
  target_link_libraries(shardkeep_tests PRIVATE shardkeep_core shardkeep GTest::gmock_main)
  target_compile_options(shardkeep_tests PRIVATE -O0)  # They take longer to optimize than to run.
  shardkeep_target(shardkeep_tests)

  # So that the example is held to the same warnings and checks.
  add_executable(shardkeep_example examples/cpp/train.cpp)
  target_link_libraries(shardkeep_example PRIVATE shardkeep)
  shardkeep_target(shardkeep_example)

  # How the tests start the program: under the emulator, if they run under one.
  list(JOIN CMAKE_CROSSCOMPILING_EMULATOR " " emulator)
  file(GENERATE OUTPUT run-shardkeep
       CONTENT "#!/bin/sh\nexec ${emulator} '$<TARGET_FILE:shardkeep_program>' \"$@\"\n"
       FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
endif()

if(SHARDKEEP_TESTS AND CMAKE_CROSSCOMPILING)
  # The tests of the kernel sets alone, which build in seconds.
  add_executable(shardkeep_kernel_tests tests/cpp/kernel_sets_test.cpp ${kernel_sets}
                 src/kernels/isa.cpp src/kernels/minifloat.cpp src/base/text.cpp)
  target_include_directories(shardkeep_kernel_tests PRIVATE src)
  target_include_directories(shardkeep_kernel_tests SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
  target_link_libraries(shardkeep_kernel_tests PRIVATE ${FMT_LIBRARY} GTest::gtest_main)
  shardkeep_target(shardkeep_kernel_tests)

  enable_testing()
  include(GoogleTest)
  foreach(target shardkeep_tests shardkeep_kernel_tests)
    gtest_discover_tests(${target} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 600 NO_PRETTY_VALUES
                         TEST_PREFIX ${target}. PROPERTIES LABELS ${target})
  endforeach()
endif()

if(SHARDKEEP_FUZZ)
  add_executable(shardkeep_fuzz tests/fuzz/targets.cpp tests/cpp/fault_store.cpp)
  target_link_libraries(shardkeep_fuzz PRIVATE shardkeep_core GTest::gtest)
  target_link_options(shardkeep_fuzz PRIVATE -fsanitize=fuzzer)
  shardkeep_target(shardkeep_fuzz)
endif()

if(SHARDKEEP_BENCHMARKS)
  file(GLOB benchmark_sources CONFIGURE_DEPENDS bench/*.cpp)
  foreach(source ${benchmark_sources})
    cmake_path(GET source STEM name)
    add_executable(shardkeep_${name}_bench ${source})
    target_link_libraries(shardkeep_${name}_bench PRIVATE shardkeep_core benchmark::benchmark)
    shardkeep_target(shardkeep_${name}_bench)
  endforeach()
endif()
