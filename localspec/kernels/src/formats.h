// The weight types that the kernels cover, and how each lies in memory once repacked.
//
// Quantized weights are stored in stripes of a few rows, one row to a 32-bit vector lane. They are never summed across
// lanes, so unpacked weights serve many tokens and each token's sum has one order at any batch width.
//
//   step    4 columns: one lane's worth of 8-bit codes
//   block   8 steps: `bits` planes of 4 bytes a row
//   group   the 16 or 32 columns that share a scale
//   span    the 1 or 8 blocks that share a float scale, in the weights and in the activations
//
// Each plane of a matrix is a separate array, and so are the spans' headers: a core reads several streams from
// memory much faster than one. A header is float scales, [float mins], [group mins], [group scales]. A weight is
//   scale * group_scale * (code - zero) - min * group_min     in spans of 8 blocks
//   scale * (code - zero) + min                               in spans of 1 block
#pragma once

#include <cstddef>
#include <cstdint>

namespace localspec {

enum class Format {
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    IQ4_NL,
    MXFP4,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ4_XS,
    F32,
    F16,
    BF16,
    Unknown
};
constexpr int kQuantizedFormats = static_cast<int>(Format::F32);
constexpr int kFormats = static_cast<int>(Format::Unknown);

constexpr int kStepColumns = 4;
constexpr int kBlockSteps = 8;
constexpr int kBlockColumns = 32;

// Some types store an index into a table of codes.
enum class Table { None, NonLinear, Fp4 };

struct Layout {
    const char *name;  // as ggml_type_name gives it
    int file_bytes;    // of one row's span (or one float) in a GGUF file
    int bits = 0;
    int blocks = 0;
    int group_columns = 0;
    int zero = 0;
    bool has_min = false;
    Table table = Table::None;

    constexpr int columns() const { return blocks * kBlockColumns; }
    constexpr int groups() const { return columns() / group_columns; }
    constexpr bool has_group_scales() const { return blocks > 1; }
    // Offsets within a header, in bytes a row.
    constexpr int group_mins_at() const { return has_min ? 4 : 2; }
    constexpr int group_scales_at() const { return group_mins_at() + (has_group_scales() && has_min ? groups() : 0); }
    constexpr int header_bytes() const { return group_scales_at() + (has_group_scales() ? groups() : 0); }
    // The largest |code - zero|.
    constexpr int magnitude() const { return zero ? zero : (1 << bits) - 1; }
    // One token's span of activations: int8 values, a word a group, a float scale.
    constexpr int input_bytes() const { return columns() + 4 * groups() + 4; }
};

constexpr Layout kLayouts[kFormats] = {
    {"q4_0", 18, 4, 1, 32, 8},
    {"q4_1", 20, 4, 1, 32, 0, true},
    {"q5_0", 22, 5, 1, 32, 16},
    {"q5_1", 24, 5, 1, 32, 0, true},
    {"q8_0", 34, 8, 1, 32, 128},
    {"iq4_nl", 18, 4, 1, 32, 128, false, Table::NonLinear},
    {"mxfp4", 17, 4, 1, 32, 12, false, Table::Fp4},
    {"q2_K", 84, 2, 8, 16, 0, true},
    {"q3_K", 110, 3, 8, 16, 4},
    {"q4_K", 144, 4, 8, 32, 0, true},
    {"q5_K", 176, 5, 8, 32, 0, true},
    {"q6_K", 210, 6, 8, 16, 32},
    {"iq4_xs", 136, 4, 8, 32, 128, false, Table::NonLinear},
    {"f32", 4},
    {"f16", 2},
    {"bf16", 2},
};

// The formats' own values, plus their `zero`.
alignas(16) constexpr uint8_t kNonLinearCodes[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                                     129, 141, 153, 166, 181, 197, 217, 241};
alignas(16) constexpr uint8_t kFp4Codes[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// Where one stripe lies.
struct Stripe {
    uint8_t *headers, *first_plane;
    size_t plane_stride;
};

constexpr const Layout &layout_of(Format format) { return kLayouts[static_cast<int>(format)]; }
constexpr bool is_quantized(Format format) { return static_cast<int>(format) < kQuantizedFormats; }

}  // namespace localspec
