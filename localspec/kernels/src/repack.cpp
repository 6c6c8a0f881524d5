// From GGUF's block types to the stripes of formats.h. Every value is kept exactly.
#include "repack.h"

#include <array>
#include <cstring>
#include <utility>

#include "inline.h"

namespace localspec {
namespace {

// One row's span with every field taken apart.
struct Span {
    uint16_t scale, min;
    int8_t group_scales[16];
    uint8_t group_mins[16];
    uint8_t codes[256];
};

// `Count` bytes hold `Count` codes in their lowest `Bits` bits, the next `Count` in the bits above, and so on.
template <int Count, int Bits> LOCALSPEC_INLINE void add_fields(const uint8_t *bytes, uint8_t *codes, int shift = 0) {
    uint8_t own[Count];  // a copy cannot alias `codes`, which lets the loop vectorize
    std::memcpy(own, bytes, Count);
    UNROLLED_FOR (int field = 0; field < 8 / Bits; field++)
        for (int i = 0; i < Count; i++)
            codes[field * Count + i] |= static_cast<uint8_t>((own[i] >> field * Bits & ((1 << Bits) - 1)) << shift);
}

void read_six_bit_pairs(const uint8_t *bytes, Span &span) {
    for (int g = 0; g < 4; g++) {
        span.group_scales[g] = bytes[g] & 63;
        span.group_mins[g] = bytes[g + 4] & 63;
        span.group_scales[g + 4] = static_cast<int8_t>((bytes[g + 8] & 15) | (bytes[g] >> 6) << 4);
        span.group_mins[g + 4] = static_cast<uint8_t>(bytes[g + 8] >> 4 | (bytes[g + 4] >> 6) << 4);
    }
}

// Half of the power of two that an MXFP4 exponent stands for, as a bfloat16.
uint16_t half_power_of_two(uint8_t exponent) {
    return static_cast<uint16_t>(exponent < 2 ? 0x20 << exponent : (exponent - 1) << 7);
}

template <Format F> void decode(const uint8_t *in, Span &span) {
    constexpr Layout L = layout_of(F);
    uint8_t *codes = span.codes;
    std::memset(codes, 0, L.columns());
    if constexpr (F == Format::Q8_0) {
        span.scale = read<uint16_t>(in);
        for (int c = 0; c < 32; c++)
            codes[c] = in[2 + c] ^ 128;
    } else if constexpr (L.blocks == 1) {
        span.scale = F == Format::MXFP4 ? half_power_of_two(in[0]) : read<uint16_t>(in);
        if (L.has_min)
            span.min = read<uint16_t>(in + 2);
        add_fields<16, 4>(in + L.file_bytes - 16, codes);
        if constexpr (L.bits == 5)
            for (int i = 0; i < 4; i++)
                add_fields<1, 1>(in + L.file_bytes - 20 + i, codes + 8 * i, 4);
    } else if constexpr (F == Format::Q2_K) {
        span.scale = read<uint16_t>(in + 80), span.min = read<uint16_t>(in + 82);
        for (int g = 0; g < 16; g++)
            span.group_scales[g] = in[g] & 15, span.group_mins[g] = in[g] >> 4;
        for (int i = 0; i < 2; i++)
            add_fields<32, 2>(in + 16 + 32 * i, codes + 128 * i);
    } else if constexpr (F == Format::Q3_K) {
        span.scale = read<uint16_t>(in + 108);
        uint8_t scales[16] = {};
        add_fields<8, 4>(in + 96, scales);
        add_fields<4, 2>(in + 104, scales, 4);
        for (int g = 0; g < 16; g++)
            span.group_scales[g] = static_cast<int8_t>(scales[g] - 32);
        for (int i = 0; i < 2; i++)
            add_fields<32, 2>(in + 32 + 32 * i, codes + 128 * i);
        add_fields<32, 1>(in, codes, 2);
    } else if constexpr (F == Format::Q4_K || F == Format::Q5_K) {
        span.scale = read<uint16_t>(in), span.min = read<uint16_t>(in + 2);
        read_six_bit_pairs(in + 4, span);
        for (int i = 0; i < 4; i++)
            add_fields<32, 4>(in + L.file_bytes - 128 + 32 * i, codes + 64 * i);
        if (F == Format::Q5_K)
            add_fields<32, 1>(in + 16, codes, 4);
    } else if constexpr (F == Format::Q6_K) {
        span.scale = read<uint16_t>(in + 208);
        std::memcpy(span.group_scales, in + 192, 16);
        for (int i = 0; i < 2; i++) {
            add_fields<64, 4>(in + 64 * i, codes + 128 * i);
            add_fields<32, 2>(in + 128 + 32 * i, codes + 128 * i, 4);
        }
    } else {
        static_assert(F == Format::IQ4_XS);
        span.scale = read<uint16_t>(in);
        const unsigned high = read<uint16_t>(in + 2);
        for (int g = 0; g < 8; g++) {
            const int low = in[4 + g / 2] >> g % 2 * 4 & 15;
            span.group_scales[g] = static_cast<int8_t>(static_cast<int>(low | (high >> 2 * g & 3) << 4) - 32);
            add_fields<16, 4>(in + 8 + 16 * g, codes + 32 * g);
        }
    }
}

// The inverse of `unpack_step` in quantized_tile.h.
template <int Bits> LOCALSPEC_INLINE std::array<uint32_t, Bits> to_planes(const uint8_t *codes) {
    constexpr uint32_t kEachByte = 0x01010101;
    std::array<uint32_t, Bits> planes = {};
    UNROLLED_FOR (int step = 0; step < kBlockSteps; step++) {
        const uint32_t word = read<uint32_t>(codes + step * kStepColumns);
        if constexpr (Bits == 6) {
            const int first = step / 4 * 3;
            if (step % 4 < 3) {
                planes[first + step % 4] = word;
                continue;
            }
            // The spare bits also cancel what the other codes add when the planes are shifted, which saves masking.
            const uint32_t spare = word ^ planes[first] >> 6 ^ planes[first + 1] >> 4 ^ planes[first + 2] >> 2;
            UNROLLED_FOR (int i = 0; i < 3; i++)
                planes[first + i] |= (spare >> 2 * i & 3 * kEachByte) << 6;
        } else {
            constexpr int low = Bits & ~1;
            constexpr int per_plane = 8 / low;
            planes[step / per_plane] |= (word & ((1u << low) - 1) * kEachByte) << step % per_plane * low;
            if constexpr (Bits > low)
                planes[low] |= (word >> low & kEachByte) << step;
        }
    }
    return planes;
}

template <Format F> void repack(const uint8_t *row, int spans, Stripe stripe, int rows, int lane) {
    constexpr Layout L = layout_of(F);
    Span span = {};
    uint8_t *out = stripe.headers;
    uint8_t *block = stripe.first_plane + 4 * lane;
    for (int s = 0; s < spans; s++, row += L.file_bytes, out += L.header_bytes() * rows) {
        decode<F>(row, span);
        std::memcpy(out + 2 * lane, &span.scale, 2);
        if (L.has_min)
            std::memcpy(out + 2 * rows + 2 * lane, &span.min, 2);
        for (int g = 0; L.has_group_scales() && g < L.groups(); g++) {
            out[(L.group_scales_at() + g) * rows + lane] = static_cast<uint8_t>(span.group_scales[g]);
            if (L.has_min)
                out[(L.group_mins_at() + g / 2 * 2) * rows + 2 * lane + g % 2] = span.group_mins[g];
        }
        for (int b = 0; b < L.blocks; b++, block += 4 * rows) {
            const auto planes = to_planes<L.bits>(span.codes + b * kBlockColumns);
            UNROLLED_FOR (int p = 0; p < L.bits; p++)
                std::memcpy(block + p * stripe.plane_stride, &planes[p], 4);
        }
    }
}

template <int... F> constexpr auto repackers(std::integer_sequence<int, F...>) {
    return std::array{&repack<static_cast<Format>(F)>...};
}

}  // namespace

void repack_row(Format format, const uint8_t *row, int spans, Stripe stripe, int stripe_rows, int lane) {
    static constexpr auto kRepackers = repackers(std::make_integer_sequence<int, kQuantizedFormats>());
    kRepackers[static_cast<int>(format)](row, spans, stripe, stripe_rows, lane);
}

}  // namespace localspec
