# Each library is taken from the system if it is there, and otherwise fetched at a pinned release.
# Either way it becomes a part of what is built, which then needs none of them installed.
include(CheckCXXSourceCompiles)
include(FetchContent)

set(BUILD_SHARED_LIBS OFF)
find_package(Threads REQUIRED)

# Sets <name in lower case>_SOURCE_DIR if it has to fetch.
macro(shardkeep_fetch name repository tag)
  FetchContent_Declare(${name}
    GIT_REPOSITORY https://github.com/${repository}.git
    GIT_TAG ${tag}
    GIT_SHALLOW TRUE
    SYSTEM
    EXCLUDE_FROM_ALL
    ${ARGN})
  FetchContent_MakeAvailable(${name})
endmacro()

macro(shardkeep_require name version repository tag)
  shardkeep_fetch(${name} ${repository} ${tag} FIND_PACKAGE_ARGS ${version} CONFIG GLOBAL)
endmacro()

shardkeep_require(fmt 9 fmtlib/fmt 11.2.0)
shardkeep_require(nlohmann_json 3.11 nlohmann/json v3.12.0)
shardkeep_require(CLI11 2.1 CLIUtils/CLI11 v2.5.0)
if(SHARDKEEP_TESTS OR SHARDKEEP_FUZZ)
  shardkeep_require(GTest 1.12 google/googletest v1.17.0)
endif()
if(SHARDKEEP_BENCHMARKS)
  set(BENCHMARK_ENABLE_TESTING OFF)
  shardkeep_require(benchmark 1.7 google/benchmark v1.9.4)
endif()

get_target_property(fmt_type fmt::fmt TYPE)
if(fmt_type STREQUAL "STATIC_LIBRARY")
  set(FMT_LIBRARY fmt::fmt)
elseif(fmt_VERSION_MAJOR EQUAL 9)
  add_library(shardkeep_fmt STATIC ${CMAKE_CURRENT_LIST_DIR}/fmt.cpp)
  target_include_directories(shardkeep_fmt SYSTEM PUBLIC
                             $<TARGET_PROPERTY:fmt::fmt,INTERFACE_INCLUDE_DIRECTORIES>)
  set(FMT_LIBRARY shardkeep_fmt)
else()
  set(FMT_LIBRARY fmt::fmt-header-only)
endif()

# xxHash is used as a header alone, compiled once for each instruction set.
find_path(XXHASH_INCLUDE_DIR xxhash.h)
if(NOT XXHASH_INCLUDE_DIR)
  shardkeep_fetch(xxhash Cyan4973/xxHash v0.8.3)
  set(XXHASH_INCLUDE_DIR ${xxhash_SOURCE_DIR})
endif()

# Whether all of an archive links, with no other library. Further arguments go to the linker.
function(shardkeep_check_archive result archive)
  set(CMAKE_REQUIRED_LINK_OPTIONS ${ARGN})
  set(CMAKE_REQUIRED_LIBRARIES -Wl,--whole-archive ${archive} -Wl,--no-whole-archive
                               Threads::Threads)
  check_cxx_source_compiles("int main() {}" ${result})
endfunction()

# Sets <prefix>_LIBRARY and <prefix>_INCLUDE_DIR, if the system has an archive that stands alone.
# Where that cannot be part of a shared library, as Debian's RE2 cannot, only programs get it. The
# others get the shared library, which is added to SHARDKEEP_CARRIED and installed beside them.
function(shardkeep_find_archive prefix name header)
  set(${prefix}_LIBRARY "" PARENT_SCOPE)
  find_path(${prefix}_INCLUDE_DIR ${header})
  find_library(${prefix}_ARCHIVE lib${name}.a)
  find_library(${prefix}_SHARED lib${name}.so)
  set(archive ${${prefix}_ARCHIVE})
  if(NOT ${prefix}_INCLUDE_DIR OR NOT archive)
    return()
  endif()
  shardkeep_check_archive(${prefix}_STANDS_ALONE ${archive})
  shardkeep_check_archive(${prefix}_IS_PIC ${archive} -shared -Wl,-z,text -Wl,--exclude-libs,ALL)
  if(${prefix}_STANDS_ALONE AND ${prefix}_IS_PIC)
    set(${prefix}_LIBRARY ${archive} PARENT_SCOPE)
  elseif(${prefix}_STANDS_ALONE AND ${prefix}_SHARED)
    set(is_program "$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>")
    set(${prefix}_LIBRARY "$<IF:${is_program},${archive},${${prefix}_SHARED}>" PARENT_SCOPE)
    set(SHARDKEEP_CARRIED ${SHARDKEEP_CARRIED} ${${prefix}_SHARED} PARENT_SCOPE)
  endif()
endfunction()

# For its CRC-32.
shardkeep_find_archive(DEFLATE deflate libdeflate.h)
if(NOT DEFLATE_LIBRARY)
  set(LIBDEFLATE_BUILD_SHARED_LIB OFF CACHE BOOL "")
  set(LIBDEFLATE_BUILD_GZIP OFF CACHE BOOL "")
  shardkeep_fetch(libdeflate ebiggers/libdeflate v1.24)
  set(DEFLATE_INCLUDE_DIR ${libdeflate_SOURCE_DIR})
  set(DEFLATE_LIBRARY libdeflate_static)
endif()

# The last release that does not need Abseil.
shardkeep_find_archive(RE2 re2 re2/re2.h)
if(NOT RE2_LIBRARY)
  set(RE2_BUILD_TESTING OFF CACHE BOOL "")
  shardkeep_fetch(re2 google/re2 2023-03-01)
  set(RE2_INCLUDE_DIR ${re2_SOURCE_DIR})
  set(RE2_LIBRARY re2)
endif()
