// A change to how ggml clears its CPU buffers.
#pragma once

namespace localspec {

struct BufferType;

// Holds for the rest of the process. `type` is ggml_backend_cpu_buffer_type().
void zero_lazily(BufferType *type);

}  // namespace localspec
