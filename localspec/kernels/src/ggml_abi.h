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

using CustomOp = void (*)(Tensor *node, int thread, int threads, void *user);

// What ggml reads from a custom node's op_params.
struct CustomParams {
    CustomOp run;
    int tasks;
    void *user;
};

// Operation ids move between ggml versions, so the loader looks them up by name.
struct OpIds {
    int32_t none, custom, mul_mat, mul_mat_id, flash_attn, set_rows, view, reshape, permute;
};

// Makes `node` a custom operation. Our own `Params` travel in the rest of op_params.
template <class Params> void take_over(Tensor *node, const OpIds &ops, CustomOp run, void *user, const Params &params) {
    static_assert(sizeof(CustomParams) + sizeof(Params) <= sizeof node->op_params);
    constexpr int kEveryThread = -1;
    const CustomParams custom = {run, kEveryThread, user};
    node->op = ops.custom;
    std::memcpy(node->op_params, &custom, sizeof custom);
    std::memcpy(reinterpret_cast<char *>(node->op_params) + sizeof custom, &params, sizeof params);
}

template <class Params> Params params_of(const Tensor *node) {
    Params params;
    std::memcpy(&params, reinterpret_cast<const char *>(node->op_params) + sizeof(CustomParams), sizeof params);
    return params;
}

inline bool is_taken_over_by(const Tensor *node, const OpIds &ops, CustomOp run) {
    return node->op == ops.custom && std::memcmp(node->op_params, &run, sizeof run) == 0;
}

}  // namespace localspec
