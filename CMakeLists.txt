# Builds the CPU kernels. Where they cannot be built, the package installs without them and says so when it runs.
cmake_minimum_required(VERSION 3.21)
project(localspec NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler: localspec will run on llama.cpp's own kernels.")
  return()
endif()
enable_language(CXX)

option(LOCALSPEC_EMULATE "For tests: run AVX-512 through SIMDe on a CPU that only has AVX2" OFF)

set(src localspec/kernels/src)
set(sources attention.cpp cache.cpp cpu.cpp exports.cpp pages.cpp product.cpp repack.cpp runs.cpp)
list(TRANSFORM sources PREPEND ${src}/)
add_library(localspec_kernels MODULE ${sources})
set_target_properties(localspec_kernels PROPERTIES
  PREFIX "" CXX_STANDARD 17 CXX_STANDARD_REQUIRED ON CXX_VISIBILITY_PRESET hidden)

if(MSVC)
  target_compile_options(localspec_kernels PRIVATE /fp:precise /permissive-)
  set(avx2_flags /arch:AVX2)
  set(avx512_flags /arch:AVX512)
else()
  # A compiler that fuses multiplies on its own may do so for one batch width and not another.
  target_compile_options(localspec_kernels PRIVATE -ffp-contract=off -Wno-psabi)
  set(avx2_flags -O2 -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512dq -mavx512bw -mavx512vl -mavx512vnni)
endif()
if(LOCALSPEC_EMULATE)
  target_compile_definitions(localspec_kernels PRIVATE LOCALSPEC_EMULATE)
  set(avx512_flags ${avx2_flags})
endif()

function(add_isa name)
  target_sources(localspec_kernels PRIVATE ${src}/isa_${name}.cpp)
  set_source_files_properties(${src}/isa_${name}.cpp PROPERTIES COMPILE_OPTIONS "${${name}_flags}")
endfunction()

include(CheckCXXSourceCompiles)
check_cxx_source_compiles("
  #if !defined(__x86_64__) && !defined(_M_X64)
  #error
  #endif
  int main() {}" LOCALSPEC_X86)
if(LOCALSPEC_X86)
  target_compile_definitions(localspec_kernels PRIVATE LOCALSPEC_X86)
  add_isa(avx2)
  add_isa(avx512)
endif()

install(TARGETS localspec_kernels LIBRARY DESTINATION localspec/kernels)
