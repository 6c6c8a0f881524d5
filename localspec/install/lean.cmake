# Halves the time that llama-cpp-python takes to compile. CMake reads this after each project(), as CMAKE_PROJECT_INCLUDE.
if(NOT PROJECT_NAME STREQUAL "llama.cpp")
  return()
endif()

# The binding forces `common` on in the cache, which a normal variable hides.
set(LLAMA_BUILD_COMMON OFF)
set(LLAMA_ALL_WARNINGS OFF CACHE BOOL "")
set(MTMD_VIDEO OFF CACHE BOOL "")
if(GGML_BACKEND_DL)
  set(CMAKE_INSTALL_BINDIR llama_cpp/lib CACHE PATH "")  # where the modules go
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
