// The little of ggml that the kernels touch. It is declared here so that building needs no llama.cpp;
// the loader proves it against the loaded library before any model runs (self_test.py).
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace localspec {

struct Tensor {
    int32_t type;
    void *buffer;
    int64_t ne[4];  // elements along each axis
    size_t nb[4];   // bytes between them
    int32_t op;
    int32_t op_params[16];
    int32_t flags;
    Tensor *src[10];
    Tensor *view_src;
    size_t view_offs;
    char *data;
    char name[64];
};

// ggml passes over a node without this flag.
constexpr int32_t kComputeFlag = 16;

using CustomOp = void (*)(Tensor *node, int thread, int threads, void *user);

// What ggml reads from a custom node's op_params.
struct CustomParams {
    CustomOp run;
    int tasks;
    void *user;
};

// Operation ids move between ggml versions, so the loader looks them up by name.
struct OpIds {
    int32_t none, custom, mul_mat, mul_mat_id, flash_attn, set_rows, view, reshape, permute, add, mul, rms_norm, rope,
        glu;
    int32_t transpose, get_rows, cpy, concat, ssm_conv, gated_delta_net, scale;
};

// A node's op_params, as ggml wrote them.
template <class Options> Options options_of(const Tensor *node) {
    static_assert(sizeof(Options) <= sizeof node->op_params);
    Options options;
    std::memcpy(&options, node->op_params, sizeof options);
    return options;
}

}  // namespace localspec
