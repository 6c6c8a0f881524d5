// Consecutive nodes that we have taken over run as one custom operation, the first of them.
//
// So the waits between them are ours, not ggml's: they cost less, they are left out where no thread needs another's
// results, and they give way to a thread that has no core.
#pragma once

#include <cstddef>
#include <cstring>
#include <vector>

#include "ggml_abi.h"
#include "team.h"

namespace localspec {

struct Session;

// What runs a kind of node.
struct Operation {
    void (*run)(Session &, Tensor *node, Worker);
    // For what changes from batch to batch. It is called before each, also when the graph is reused.
    void (*prepare)(Session &, Tensor *node) = nullptr;
    // Whether each worker keeps to its even share of the rows, in the result and in the sources of that shape.
    bool splits_by_row = false;
};

struct Link {
    Tensor *node;
    const Operation *operation;
    bool waits;  // for every worker to finish the links before it
};

using Chain = std::vector<Link>;

// Takes the node over, as the next link of the open chain or as the first of a new one.
void add_link(Session &session, Tensor *node, const Operation &operation);
// Whether the node starts a chain of a reused graph. If so, the chain is prepared for this batch.
bool resume_chain(Session &session, Tensor *node);

// An operation's own `Params` travel in the node's op_params, behind what ggml reads.
template <class Params> void set_params(Tensor *node, const Params &params) {
    static_assert(sizeof(CustomParams) + sizeof(Params) <= sizeof node->op_params);
    std::memcpy(reinterpret_cast<char *>(node->op_params) + sizeof(CustomParams), &params, sizeof params);
}

template <class Params> Params params_of(const Tensor *node) {
    Params params;
    std::memcpy(&params, reinterpret_cast<const char *>(node->op_params) + sizeof(CustomParams), sizeof params);
    return params;
}

}  // namespace localspec
