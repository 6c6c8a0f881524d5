// What an instruction set provides. Each isa_*.cpp fills in one `Isa` from the shared tiling (tiling.h).
#pragma once

#include <cstddef>
#include <cstdint>

#include "formats.h"

namespace localspec {

constexpr int kMaxTileTokens = 12;
constexpr int kMaxProductTokens = 8;
// A product's tile for a batch that takes several, which leaves all its sums in registers.
constexpr int kWideTileTokens = 6;
constexpr int kMaxStripeRows = 32;
// Float rows must be a whole number of the widest vector.
constexpr int kWidestVector = 16;
constexpr int kMaxHead = 512;
constexpr int kCacheTile = 16;
constexpr int kPrefetchBytes = 512;

// One stripe of quantized weights times a few tokens.
struct StripeTask {
    Stripe weights;
    const uint8_t *inputs;  // span by span, and within a span token by token
    int spans;
    float *const *outputs;  // a pointer a token
    int64_t first_row;
};

// Rows of float weights, as the file has them, times any number of tokens.
struct FloatTask {
    const char *weights;
    size_t row_bytes;
    int64_t first_row, end_row, columns;
    const void *const *inputs;  // floats, or what `PairedKernels` made of them
    float *const *outputs;
    int tokens;
};

// Which of a run's listed cells a token attends to, in position order: those from `begin` to `end`, and then a few
// further on, which are its own branch of a draft tree.
struct Window {
    int32_t begin, end;
    int32_t first_extra, extra_count;  // in the run's list of such indexes
};

// One head's part of a cache, laid out as cache_layouts.h says.
struct CacheHead {
    uint8_t *data;
    size_t cells;
    int size;
};

struct Query {
    const float *values;
    float *output;
    Window window;
    float sink;  // -inf for none
};

// A few queries of one run against one cache head.
struct AttentionTask {
    const Query *queries;
    CacheHead keys, values;
    const int32_t *cells, *extras;
    float scale, softcap;
    float *scores;  // scratch: a row a query
    size_t score_row_floats;
};

enum class Direction { In, Out };

struct AttentionKernels {
    void (*store_key)(const float *key, const CacheHead &head, int cell);
    void (*store_value)(const float *value, const CacheHead &head, int cell);
    // Between a cell and as many bytes as ggml gives it, in an order of the layout's own.
    void (*copy_key)(const CacheHead &head, int cell, uint8_t *bytes, Direction direction);
    void (*copy_value)(const CacheHead &head, int cell, uint8_t *bytes, Direction direction);
    void (*attend[kMaxTileTokens])(const AttentionTask &);  // by query count, less one
};

struct QuantizedKernels {
    // Writes one token's spans `stride` bytes apart.
    void (*quantize)(const float *values, int spans, uint8_t *out, size_t stride);
    // For a batch wide enough to repay it: spreads a stripe's codes out to a byte each, and multiplies those by a wide
    // tile, or by one token less. Null where they are bytes already.
    void (*unpack)(Stripe weights, int blocks, Stripe out);
    void (*multiply_unpacked[2])(const StripeTask &);
    void (*multiply[kMaxProductTokens])(const StripeTask &);  // by token count, less one
};

// For BF16 rows that are a multiple of this many columns.
constexpr int kPairedColumns = 32;
struct PairedKernels {
    void (*narrow)(const float *values, int64_t count, uint8_t *out);
    void (*multiply)(const FloatTask &);
};

// x times the sigmoid of (linear * x + cubic * x^3), which is SiLU, or GELU as ggml has it.
struct Activation {
    float linear, cubic;
};

struct RowKernels {
    using Combine = void (*)(const float *a, const float *b, float *out, int64_t count);
    Combine add, multiply;
    void (*scale)(const float *values, float factor, float *out, int64_t count);
    void (*normalize)(const float *values, float epsilon, float *out, int64_t count);
    void (*gate)(const float *gates, const float *values, Activation activation, float *out, int64_t count);
};

// One token of one head, for the gated delta rule.
struct DeltaToken {
    const float *query, *key, *value;
    float decay, beta, scale;
    float *output;
    float *deltas;  // where to note what it adds to each row of the state, if anywhere
    float *state;   // where to put the state after it, if anywhere
};

// A token's update of a state is noted as its key, its deltas and its decay.
constexpr int update_floats(int size) { return 2 * size + kWidestVector; }

struct RecurrentKernels {
    void (*delta_rule)(const float *state, int size, const DeltaToken *tokens, int count);
    void (*replay)(const float *state, int size, const float *updates, int count, float *out);
    // For `kWidestVector` channels, which lie side by side in each column of the inputs and weights.
    void (*convolve)(const float *inputs, const float *weights, int taps, int tokens, float *out, size_t stride);
};

struct Isa {
    int stripe_rows, product_tokens, tile_tokens;
    QuantizedKernels quantized[kQuantizedFormats];
    void (*multiply_floats[kFormats - kQuantizedFormats])(const FloatTask &);
    AttentionKernels f16_attention, q8_attention;
    RowKernels rows;
    void (*prefetch)(uintptr_t weights, size_t bytes);
    RecurrentKernels recurrent;
    const PairedKernels *paired_bf16 = nullptr;

    // Null for a type of cache that is not covered.
    const AttentionKernels *attention(Format cache) const {
        return cache == Format::F16 ? &f16_attention : cache == Format::Q8_0 ? &q8_attention : nullptr;
    }
};

extern const Isa kAvx2, kAvxVnni, kAvx512, kNeon;
extern const PairedKernels kAvx512Bf16;

// The instruction set of that name, if it is built in and this CPU can run it.
const Isa *find_isa(const char *name);

}  // namespace localspec
