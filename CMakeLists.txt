# Builds the CPU kernels. Where they cannot be built, the package installs without them and says so when it runs.
cmake_minimum_required(VERSION 3.21)
project(localspec NONE)

include(CheckLanguage)
check_language(CXX)
# A wheel for other machines is built with LOCALSPEC_ALL_KERNELS set, and then leaves nothing out.
if(NOT CMAKE_CXX_COMPILER AND NOT "$ENV{LOCALSPEC_ALL_KERNELS}")
  message(WARNING "No C++ compiler: localspec will run on llama.cpp's own kernels.")
  return()
endif()
enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

set(LOCALSPEC_ISAS "avx2;avxvnni;avx512;avx512bf16;neon" CACHE STRING "The instruction sets to build, where the compiler can")
set(LOCALSPEC_EMULATE "" CACHE FILEPATH "For tests: a header that gives AVX-VNNI and AVX-512 to a CPU with AVX2")
set(LOCALSPEC_DRIVER "" CACHE FILEPATH "For tests: build a program from this source, in place of the library")

set(src localspec/kernels/src)
set(sources attention.cpp buffers.cpp cache.cpp chain.cpp convolution.cpp cpu.cpp delta.cpp exports.cpp product.cpp
  repack.cpp rows.cpp runs.cpp states.cpp)
list(TRANSFORM sources PREPEND ${src}/)
if(LOCALSPEC_DRIVER)
  add_executable(localspec_kernels ${sources} ${LOCALSPEC_DRIVER})
  target_include_directories(localspec_kernels PRIVATE ${src})
else()
  add_library(localspec_kernels MODULE ${sources} ${src}/pages.cpp)
  install(TARGETS localspec_kernels LIBRARY DESTINATION localspec/kernels)
endif()
set_target_properties(localspec_kernels PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET hidden)

if(MSVC)
  target_compile_options(localspec_kernels PRIVATE /fp:precise /permissive-)
  # Python does not bring the C++ runtime's DLL.
  set_target_properties(localspec_kernels PROPERTIES MSVC_RUNTIME_LIBRARY MultiThreaded)
  set(avx2_flags /arch:AVX2)
  set(avxvnni_flags /arch:AVX2)
  set(avx512_flags /arch:AVX512)
  set(avx512bf16_flags /arch:AVX512)
else()
  # A compiler that fuses multiplies on its own may do so for one batch width and not another.
  target_compile_options(localspec_kernels PRIVATE -ffp-contract=off $<$<CONFIG:Release>:-O2>)
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avxvnni_flags ${avx2_flags} -mavxvnni)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512dq -mavx512bw -mavx512vl -mavx512vnni)
  set(avx512bf16_flags ${avx512_flags} -mavx512bf16)
  set(neon_flags -march=armv8.2-a+dotprod)
endif()
if(MINGW)
  # Python does not look on the path for MinGW's runtime DLLs, and GCC there does not align the stack for AVX.
  target_link_options(localspec_kernels PRIVATE -static)
  target_compile_options(localspec_kernels PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wa,-muse-unaligned-vector-move>)
endif()
if(LOCALSPEC_EMULATE)
  target_compile_definitions(localspec_kernels PRIVATE LOCALSPEC_EMULATE)
  set(avxvnni_flags ${avx2_flags} -Wno-psabi -include ${LOCALSPEC_EMULATE})
  set(avx512_flags ${avxvnni_flags})
endif()

# Adds an instruction set if the compiler knows `intrinsic`, so another architecture or an old compiler leaves it out.
include(CheckCXXSourceCompiles)
function(add_isa name header type intrinsic)
  if(NOT name IN_LIST LOCALSPEC_ISAS)
    return()
  endif()
  string(TOUPPER LOCALSPEC_${name} macro)
  list(JOIN ${name}_flags " " CMAKE_REQUIRED_FLAGS)
  check_cxx_source_compiles("#include <${header}>
    ${type} f(${type} x) { return ${intrinsic}; }
    int main() {}" ${macro})
  if(${macro})
    target_compile_definitions(localspec_kernels PRIVATE ${macro})
    target_sources(localspec_kernels PRIVATE ${src}/isa_${name}.cpp)
    set_source_files_properties(${src}/isa_${name}.cpp PROPERTIES COMPILE_OPTIONS "${${name}_flags}")
  endif()
endfunction()

add_isa(avx2 immintrin.h __m256i "_mm256_maddubs_epi16(x, x)")
add_isa(avxvnni immintrin.h __m256i "_mm256_dpbusd_avx_epi32(x, x, x)")
add_isa(avx512 immintrin.h __m512i "_mm512_dpbusd_epi32(x, x, x)")
add_isa(avx512bf16 immintrin.h __m512 "_mm512_dpbf16_ps(x, _mm512_cvtne2ps_pbh(x, x), _mm512_cvtne2ps_pbh(x, x))")
add_isa(neon arm_neon.h int32x4_t "vdotq_s32(x, vdupq_n_s8(1), vdupq_n_s8(vaddvq_s32(x)))")

if("$ENV{LOCALSPEC_ALL_KERNELS}" AND NOT LOCALSPEC_NEON
   AND NOT (LOCALSPEC_AVX2 AND LOCALSPEC_AVXVNNI AND LOCALSPEC_AVX512 AND LOCALSPEC_AVX512BF16))
  message(FATAL_ERROR "This compiler cannot build all of the kernels. Use a newer one.")
endif()
