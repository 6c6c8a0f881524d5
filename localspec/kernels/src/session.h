// The kernels' state for one llama.cpp context, and for a draft head's, which borrows its weights and caches.
#pragma once

#include <map>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "cache.h"
#include "chain.h"
#include "ggml_abi.h"
#include "isa.h"
#include "pages.h"
#include "runs.h"
#include "states.h"
#include "team.h"

namespace localspec {

// What the loader learns from the loaded ggml.
struct GgmlIds {
    OpIds ops;
    int32_t types[kFormats];  // in the order of `Format`
};

// A repacked weight tensor: one matrix, or one for each expert.
struct Matrix {
    Stripe first;
    size_t header_bytes, plane_bytes;  // of one stripe
    int64_t stripe_count;              // of one expert
    bool filled = false;

    Stripe stripe(int64_t index) const {
        return {first.headers + index * header_bytes, first.first_plane + index * plane_bytes, first.plane_stride};
    }
};

struct Session {
    Session(const Isa &isa, const GgmlIds &ids, int threads, bool weights_are_mapped)
        : isa(isa), ids(ids), weights_are_mapped(weights_are_mapped), team(threads) {}

    Format format_of(const Tensor *tensor) const {
        for (int f = 0; f < kFormats; f++)
            if (ids.types[f] == tensor->type)
                return static_cast<Format>(f);
        return Format::Unknown;
    }

    const Isa &isa;
    const GgmlIds ids;
    const bool weights_are_mapped;
    Team team;
    // Set when some of the graph runs on a GPU: ggml_backend_buffer_is_host.
    bool (*is_host)(void *buffer) = nullptr;

    std::unordered_map<const Tensor *, Chain> chains;  // by their first node
    Chain *open_chain = nullptr;                       // the one that the next node may join

    Arena arena;
    std::unordered_map<const char *, Matrix> matrices;  // by the address of the file's copy
    std::vector<uint8_t> shared_inputs;

    std::unordered_map<const Tensor *, Cache> caches;
    std::map<const Tensor *, std::vector<Run>> runs;  // by mask, for the batch about to run
    bool runs_are_spent = false;

    std::unordered_map<const Tensor *, States> states;
    Tensor *last_delta_rule = nullptr;  // until the node that stores its states

    // While it is set, a matrix of that many rows has only these stripes multiplied. Its other results are -inf.
    struct Shortlist {
        int64_t rows = 0;
        std::vector<int32_t> stripes;
    } shortlist;

    const char *failure = nullptr;       // while set, nothing runs, and no cache may be trusted
    std::set<std::string> left_to_ggml;  // products and attention that we could not take, described
};

// Each takes the node over if it can, and says whether it did.
bool take_product(Session &session, Tensor *node);
bool take_attention(Session &session, Tensor *node);
bool take_row_operation(Session &session, Tensor *node);
bool take_convolution_part(Session &session, Tensor *node);
bool take_delta_rule(Session &session, Tensor *node);
bool take_state_gather(Session &session, Tensor *node);
bool take_state_store(Session &session, Tensor *node);

States *states_behind(Session &session, const Tensor *view);

// False if the node is not a write to a cache.
bool visit_cache_write(Session &session, Tensor *node);
Cache *cache_behind(Session &session, const Tensor *view);
bool can_take_cache(const Cache *cache, const Tensor *view, Cache::Role role);
void take_cache(Session &session, Cache &cache, const Tensor *view, Cache::Role role);
// For a cache that one of ggml's own operations touches.
void leave_to_ggml(Session &session, Cache &cache);

}  // namespace localspec
