# Leaves out what we do not use of llama-cpp-python. CMake reads this after each project(), as CMAKE_PROJECT_INCLUDE.
if(NOT PROJECT_NAME STREQUAL "llama.cpp")
  return()
endif()

# The binding forces `common` on in the cache, which a normal variable hides.
set(LLAMA_BUILD_COMMON OFF)
set(LLAMA_ALL_WARNINGS OFF CACHE BOOL "")
set(MTMD_VIDEO OFF CACHE BOOL "")
if(GGML_BACKEND_DL)
  set(CMAKE_INSTALL_BINDIR llama_cpp/lib CACHE PATH "")  # where the modules go
  set(CMAKE_INSTALL_RPATH $ORIGIN)
endif()

function(localspec_compile_faster)
  if(MSVC)
    return()
  endif()
  # These only describe the work, which ggml and our kernels do.
  foreach(target llama mtmd ggml ggml-rpc vendor-hash)
    if(TARGET ${target})
      target_compile_options(${target} PRIVATE -O1)
    endif()
  endforeach()
  set(headers algorithm array functional map memory set sstream string unordered_map vector)
  list(TRANSFORM headers REPLACE ".+" "<\\0>")
  foreach(target llama mtmd)
    if(TARGET ${target})
      target_precompile_headers(${target} PRIVATE ${headers})
    endif()
  endforeach()
endfunction()
cmake_language(DEFER DIRECTORY ${CMAKE_SOURCE_DIR} CALL localspec_compile_faster)

# Our kernels do most of a CPU's work, so three of ggml's 14 modules for x86 suffice: sse42, haswell and icelake.
function(localspec_drop_cpu_modules)
  file(CONFIGURE OUTPUT empty.c CONTENT "typedef int nothing;\n")
  foreach(name x64 sandybridge ivybridge piledriver skylakex cannonlake cascadelake cooperlake zen4 alderlake sapphirerapids)
    if(TARGET ggml-cpu-${name})  # a target cannot be deleted, so it is emptied
      set_target_properties(ggml-cpu-${name} PROPERTIES SOURCES ${CMAKE_BINARY_DIR}/empty.c LINK_LIBRARIES "")
      install(CODE "file(REMOVE \"\${CMAKE_INSTALL_PREFIX}/${CMAKE_INSTALL_BINDIR}/$<TARGET_FILE_NAME:ggml-cpu-${name}>\")")
    endif()
  endforeach()
endfunction()
cmake_language(DEFER DIRECTORY ${CMAKE_SOURCE_DIR} CALL localspec_drop_cpu_modules)

# The binding's libraries look only beside themselves, and a CUDA toolkit is often not on the loader's path.
function(localspec_remember_cuda)
  if(TARGET ggml-cuda)
    cmake_path(GET CUDA_cublas_LIBRARY PARENT_PATH folder)
    set_property(TARGET ggml-cuda APPEND PROPERTY INSTALL_RPATH ${folder})
  endif()
endfunction()
cmake_language(DEFER DIRECTORY ${CMAKE_SOURCE_DIR} CALL localspec_remember_cuda)
