// MUL_MAT and MUL_MAT_ID as custom operations.
#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#include "repack.h"
#include "session.h"

namespace localspec {
namespace {

// A unit of work holds about this many bytes of weights. They stay in L2 while every token passes over them.
constexpr size_t kUnitBytes = 32 << 10;
constexpr size_t kPromptUnitBytes = 128 << 10;
constexpr size_t kCacheLine = 64;
constexpr int kPromptTokens = 48;
// From this many tokens, codes are unpacked once for all tiles. Each tile then has five tokens or six.
constexpr int kUnpackingTokens = 24;
constexpr int kFloatTileRows = 12;  // a multiple of every float tile's rows
// Up to this many tokens, each thread quantizing for itself is quicker than sharing the work and waiting.
constexpr int kPrivateInputTokens = 2;

struct Params {
    Matrix *matrix;  // null for float weights, which are read where they lie
    Format format;
};

// The rows of activations, grouped by the expert that multiplies them. A plain product has one expert.
struct Batch {
    struct Group {
        int64_t expert;
        int first, count;
    };
    std::vector<const float *> inputs;
    std::vector<float *> outputs;
    std::vector<Group> groups;

    std::vector<int> sources;  // which row of the input tensor each input is: a token's experts may share one
    int64_t source_count = 0;

    int size() const { return static_cast<int>(inputs.size()); }

    // A counting sort, so that the time does not grow with the experts times the rows.
    void read(const Tensor *node) {
        const Tensor *x = node->src[1];
        places_.assign(node->src[0]->ne[2], 0);
        for_each_row(node, [&](int64_t, int64_t, int32_t expert) { places_[expert]++; });
        groups.clear();
        int rows = 0;
        for (size_t expert = 0; expert < places_.size(); expert++) {
            const int count = std::exchange(places_[expert], rows);
            if (count)
                groups.push_back({static_cast<int64_t>(expert), rows, count});
            rows += count;
        }
        inputs.resize(rows);
        outputs.resize(rows);
        sources.resize(rows);
        source_count = x->ne[1] * x->ne[2];
        for_each_row(node, [&](int64_t i, int64_t j, int32_t expert) {
            const int place = places_[expert]++;
            inputs[place] = reinterpret_cast<const float *>(x->data + i % x->ne[1] * x->nb[1] + j * x->nb[2]);
            sources[place] = static_cast<int>(i % x->ne[1] + j * x->ne[1]);
            outputs[place] = reinterpret_cast<float *>(node->data + i * node->nb[1] + j * node->nb[2]);
        });
    }

private:
    template <class Use> static void for_each_row(const Tensor *node, Use &&use) {
        const Tensor *experts = node->src[2];
        for (int64_t j = 0; j < node->ne[2]; j++)
            for (int64_t i = 0; i < node->ne[1]; i++) {
                const char *choice = experts ? experts->data + i * experts->nb[0] + j * experts->nb[1] : nullptr;
                const int32_t expert = choice ? *reinterpret_cast<const int32_t *>(choice) : 0;
                if (expert >= 0 && expert < node->src[0]->ne[2])
                    use(i, j, expert);
            }
    }

    std::vector<int> places_;  // by expert
};

uint8_t *next_cache_line(uint8_t *bytes) { return bytes + -reinterpret_cast<uintptr_t>(bytes) % kCacheLine; }

int64_t divide_up(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }

template <class Use> void for_each_tile(const Isa &isa, const Batch::Group &group, Use &&use) {
    split_evenly(group.count, group.count <= isa.product_tokens ? isa.product_tokens : kWideTileTokens,
                 [&](int first, int count) { use(group.first + first, count); });
}

class QuantizedProduct {
public:
    QuantizedProduct(Session &session, const Tensor *weights, Params params, const Batch &batch, Worker worker)
        : session_(session),
          isa_(session.isa),
          weights_(weights),
          matrix_(*params.matrix),
          format_(params.format),
          layout_(layout_of(format_)),
          kernels_(isa_.quantized[static_cast<int>(format_)]),
          batch_(batch),
          worker_(worker),
          spans_(static_cast<int>(weights->ne[0] / layout_.columns())),
          token_bytes_(static_cast<size_t>(spans_) * layout_.input_bytes()) {}

    void run() {
        if (!matrix_.filled)
            fill();
        quantize_inputs();
        if (session_.shortlist.rows == weights_->ne[1])
            use_shortlist();
        const size_t unit_bytes = batch_.size() < kPromptTokens ? kUnitBytes : kPromptUnitBytes;
        const int64_t stripes =
            shortlist_ ? static_cast<int64_t>(session_.shortlist.stripes.size()) : matrix_.stripe_count;
        const int64_t max_size = divide_up(stripes, 16 * worker_.count);
        const int64_t unit_stripes =
            std::clamp<int64_t>(unit_bytes / (matrix_.plane_bytes * layout_.bits), 1, max_size);
        const int64_t units = divide_up(stripes, unit_stripes);
        session_.team.share(worker_, units * batch_.groups.size(), [&](int64_t unit) {
            const int64_t first = unit % units * unit_stripes;
            multiply(batch_.groups[unit / units], first, std::min(first + unit_stripes, stripes));
        });
    }

private:
    void use_shortlist() {
        shortlist_ = session_.shortlist.stripes.data();
        const int64_t begin = worker_.share_begin(weights_->ne[1], worker_.index);
        const int64_t end = worker_.share_begin(weights_->ne[1], worker_.index + 1);
        for (float *output : batch_.outputs)
            std::fill(output + begin, output + end, -std::numeric_limits<float>::infinity());
        session_.team.wait(worker_);
    }

    // Repacking waits for the first product, where every thread is at hand.
    void fill() {
        const int rows = isa_.stripe_rows;
        session_.team.share(worker_, matrix_.stripe_count * weights_->ne[2], [&](int64_t stripe) {
            const char *expert = weights_->data + stripe / matrix_.stripe_count * weights_->nb[2];
            const int64_t first = stripe % matrix_.stripe_count * rows;
            for (int lane = 0; lane < rows && first + lane < weights_->ne[1]; lane++)
                repack_row(format_, reinterpret_cast<const uint8_t *>(expert + (first + lane) * weights_->nb[1]),
                           spans_, matrix_.stripe(stripe), rows, lane);
        });
        session_.team.wait(worker_);
        if (worker_.index != 0)
            return;
        matrix_.filled = true;
        if (session_.weights_are_mapped)
            release_pages(weights_->data, weights_->ne[2] * weights_->nb[2]);
    }

    void quantize_inputs() {
        thread_local std::vector<uint8_t> own;
        const bool shared = batch_.size() > kPrivateInputTokens;
        if (!shared && own.size() < batch_.size() * token_bytes_)
            own.resize(batch_.size() * token_bytes_);
        inputs_ = shared ? session_.shared_inputs.data() : own.data();
        // Threads take separate spans, not tokens, because a span's tokens share cache lines.
        const int64_t begin = shared ? worker_.share_begin(spans_, worker_.index) : 0;
        const int64_t end = shared ? worker_.share_begin(spans_, worker_.index + 1) : spans_;
        quantize_spans(begin, static_cast<int>(end - begin));
        if (shared)
            session_.team.wait(worker_);
    }

    // A token is quantized for its first expert, and copied for the others.
    void quantize_spans(int64_t begin, int spans) {
        struct Row {
            uint8_t *first_span;
            size_t stride;
        };
        thread_local std::vector<Row> by_source;
        by_source.assign(batch_.source_count, {});
        const size_t bytes = layout_.input_bytes();
        for (const Batch::Group &group : batch_.groups)
            for_each_tile(isa_, group, [&](int first, int count) {
                for (int t = 0; t < count; t++) {
                    const Row row = {inputs_ + first * token_bytes_ + (begin * count + t) * bytes, count * bytes};
                    Row &done = by_source[batch_.sources[first + t]];
                    if (done.first_span) {
                        for (int s = 0; s < spans; s++)
                            std::memcpy(row.first_span + s * row.stride, done.first_span + s * done.stride, bytes);
                        continue;
                    }
                    const float *values = batch_.inputs[first + t] + begin * layout_.columns();
                    kernels_.quantize(values, spans, row.first_span, row.stride);
                    done = row;
                }
            });
    }

    void multiply(const Batch::Group &group, int64_t first_place, int64_t end_place) const {
        if (group.count >= kUnpackingTokens && kernels_.unpack) {
            for (int64_t place = first_place; place < end_place; place++)
                multiply_unpacked(group, place);
            return;
        }
        for_each_tile(isa_, group, [&](int first, int count) {
            for (int64_t place = first_place; place < end_place; place++)
                multiply_stripe(kernels_.multiply[count - 1], stripe_at(group, place), place, first, count);
        });
    }

    void multiply_unpacked(const Batch::Group &group, int64_t place) const {
        const Stripe packed = stripe_at(group, place);
        // The planes start at different places in the caches' sets.
        const size_t plane_stride = matrix_.plane_bytes + 9 * kCacheLine;
        thread_local std::vector<uint8_t> codes;
        codes.resize(std::max(codes.size(), kBlockSteps * plane_stride + kCacheLine));
        const Stripe unpacked = {packed.headers, next_cache_line(codes.data()), plane_stride};
        kernels_.unpack(packed, spans_ * layout_.blocks, unpacked);
        // Each tile fetches its part of the next stripe, or unpacking that would wait for memory.
        const size_t bytes_a_token = divide_up(matrix_.plane_bytes, group.count);
        const auto part = [&](int token) {
            return std::min(bytes_a_token * (token - group.first), matrix_.plane_bytes) / kCacheLine * kCacheLine;
        };
        for_each_tile(isa_, group, [&](int first, int count) {
            const uintptr_t next = reinterpret_cast<uintptr_t>(packed.first_plane) + matrix_.plane_bytes + part(first);
            const size_t bytes = part(first + count) - part(first);
            for (int plane = 0; plane < layout_.bits; plane++)
                isa_.prefetch(next + plane * packed.plane_stride, bytes);
            multiply_stripe(kernels_.multiply_unpacked[kWideTileTokens - count], unpacked, place, first, count);
        });
    }

    int64_t stripe_number(int64_t place) const { return shortlist_ ? shortlist_[place] : place; }

    Stripe stripe_at(const Batch::Group &group, int64_t place) const {
        return matrix_.stripe(group.expert * matrix_.stripe_count + stripe_number(place));
    }

    void multiply_stripe(void (*kernel)(const StripeTask &), Stripe stripe, int64_t place, int first,
                         int tokens) const {
        const StripeTask task = {stripe, inputs_ + first * token_bytes_, spans_, &batch_.outputs[first],
                                 stripe_number(place) * isa_.stripe_rows};
        const int64_t rows = weights_->ne[1] - task.first_row;
        if (rows >= isa_.stripe_rows)
            return kernel(task);
        // The last stripe is padded, and its surplus rows must not reach the output.
        float padded[kMaxProductTokens][kMaxStripeRows];
        float *padded_rows[kMaxProductTokens];
        for (int t = 0; t < tokens; t++)
            padded_rows[t] = padded[t];
        kernel({task.weights, task.inputs, task.spans, padded_rows, 0});
        for (int t = 0; t < tokens; t++)
            std::copy_n(padded[t], rows, task.outputs[t] + task.first_row);
    }

    Session &session_;
    const Isa &isa_;
    const Tensor *weights_;
    Matrix &matrix_;
    const Format format_;
    const Layout &layout_;
    const QuantizedKernels &kernels_;
    const Batch &batch_;
    const Worker worker_;
    const int spans_;
    const size_t token_bytes_;
    uint8_t *inputs_ = nullptr;
    const int32_t *shortlist_ = nullptr;
};

const PairedKernels *paired_kernels(const Session &session, const Tensor *weights, Format format) {
    return format == Format::BF16 && weights->ne[0] % kPairedColumns == 0 ? session.isa.paired_bf16 : nullptr;
}

void multiply_floats(Session &session, const Tensor *weights, Format format, const Batch &batch, Worker worker) {
    const PairedKernels *paired = paired_kernels(session, weights, format);
    const auto multiply =
        paired ? paired->multiply : session.isa.multiply_floats[static_cast<int>(format) - kQuantizedFormats];
    thread_local std::vector<const void *> inputs;
    inputs.assign(batch.inputs.begin(), batch.inputs.end());
    if (paired) {
        for (int t = 0; t < batch.size(); t++) {
            uint8_t *narrowed = next_cache_line(session.shared_inputs.data()) + t * 2 * weights->ne[0];
            if (t % worker.count == worker.index)
                paired->narrow(batch.inputs[t], weights->ne[0], narrowed);
            inputs[t] = narrowed;
        }
        session.team.wait(worker);
    }
    const int64_t unit_rows =
        std::clamp<int64_t>(kPromptUnitBytes / weights->nb[1] / kFloatTileRows, 1, 5) * kFloatTileRows;
    const int64_t units = divide_up(weights->ne[1], unit_rows);
    session.team.share(worker, units * batch.groups.size(), [&](int64_t unit) {
        const Batch::Group &group = batch.groups[unit / units];
        const int64_t first = unit % units * unit_rows;
        multiply({weights->data + group.expert * weights->nb[2], weights->nb[1], first,
                  std::min(first + unit_rows, weights->ne[1]), weights->ne[0], &inputs[group.first],
                  &batch.outputs[group.first], group.count});
    });
}

// An adapter's rank may be any number. Its few rows are copied with zeros up to a whole vector, as are the tokens.
void multiply_padded(Session &session, const Tensor *weights, Format format, const Batch &batch, Worker worker) {
    const int64_t columns = divide_up(weights->ne[0], kWidestVector) * kWidestVector;
    const size_t row_bytes = columns * weights->nb[0];
    const int64_t first = worker.share_begin(weights->ne[1], worker.index);
    const int64_t rows = worker.share_begin(weights->ne[1], worker.index + 1) - first;
    thread_local std::vector<char> padded_rows;
    thread_local std::vector<float> padded_tokens;
    thread_local std::vector<const void *> inputs;
    thread_local std::vector<float *> outputs;
    for (const Batch::Group &group : batch.groups) {
        padded_rows.assign(rows * row_bytes, 0);
        for (int64_t row = 0; row < rows; row++)
            std::copy_n(weights->data + group.expert * weights->nb[2] + (first + row) * weights->nb[1],
                        weights->ne[0] * weights->nb[0], &padded_rows[row * row_bytes]);
        padded_tokens.assign(group.count * columns, 0);
        inputs.clear();
        outputs.clear();
        for (int t = 0; t < group.count; t++) {
            std::copy_n(batch.inputs[group.first + t], weights->ne[0], &padded_tokens[t * columns]);
            inputs.push_back(&padded_tokens[t * columns]);
            outputs.push_back(batch.outputs[group.first + t] + first);
        }
        session.isa.multiply_floats[static_cast<int>(format) - kQuantizedFormats](
            {padded_rows.data(), row_bytes, 0, rows, columns, inputs.data(), outputs.data(), group.count});
    }
}

void run_product(Session &session, Tensor *node, Worker worker) {
    const auto params = params_of<Params>(node);
    thread_local Batch batch;
    batch.read(node);
    if (params.matrix)
        QuantizedProduct(session, node->src[0], params, batch, worker).run();
    else if (node->src[0]->ne[0] % kWidestVector != 0)
        multiply_padded(session, node->src[0], params.format, batch, worker);
    else
        multiply_floats(session, node->src[0], params.format, batch, worker);
}

constexpr Operation kProduct = {run_product};

// Only a model's own weights may be repacked: anything else can change between batches.
bool is_model_weight(const Session &session, const Tensor *tensor) {
    return tensor->op == session.ids.ops.none && !tensor->view_src && std::strstr(tensor->name, ".weight");
}

Matrix *matrix_for(Session &session, const Tensor *weights, const Layout &layout) {
    if (const auto known = session.matrices.find(weights->data); known != session.matrices.end())
        return &known->second;
    const int rows = session.isa.stripe_rows;
    const size_t header_bytes = weights->ne[0] / layout.columns() * layout.header_bytes() * rows;
    const size_t plane_bytes = weights->ne[0] / kBlockColumns * 4 * rows;
    const int64_t stripe_count = divide_up(weights->ne[1], rows);
    const int64_t stripes = stripe_count * weights->ne[2];
    // Planes are read in step, so each starts at another place in its page and in the caches' sets.
    constexpr size_t kPage = 4096;
    constexpr size_t kStagger = 9 * 64;
    const size_t plane_stride = divide_up(plane_bytes * stripes, kPage) * kPage + kStagger;
    uint8_t *planes = session.arena.take(plane_stride * layout.bits + header_bytes * stripes);
    if (!planes)
        return nullptr;
    const Stripe first = {planes + plane_stride * layout.bits, planes, plane_stride};
    return &(session.matrices[weights->data] = {first, header_bytes, plane_bytes, stripe_count});
}

}  // namespace

bool take_product(Session &session, Tensor *node) {
    const Tensor *weights = node->src[0];
    const Tensor *x = node->src[1];
    const bool by_expert = node->op == session.ids.ops.mul_mat_id;
    Params params = {nullptr, session.format_of(weights)};
    if (params.format == Format::Unknown || session.format_of(x) != Format::F32 || x->nb[0] != sizeof(float))
        return false;
    if (x->ne[3] != 1 || weights->ne[3] != 1 || (!by_expert && weights->ne[2] != 1) || node->src[by_expert ? 3 : 2])
        return false;
    const Layout &layout = layout_of(params.format);
    if (weights->nb[0] != static_cast<size_t>(layout.file_bytes))
        return false;

    size_t token_bytes = 0;
    if (is_quantized(params.format)) {
        if (!is_model_weight(session, weights))
            return false;
        token_bytes = weights->ne[0] / layout.columns() * layout.input_bytes();
        if (!(params.matrix = matrix_for(session, weights, layout)))
            return false;
    } else if (weights->ne[0] % kWidestVector != 0 && !std::strstr(weights->name, ".lora_")) {
        return false;
    } else if (paired_kernels(session, weights, params.format)) {
        token_bytes = 2 * weights->ne[0];
    }
    const size_t input_bytes = node->ne[1] * node->ne[2] * token_bytes + kCacheLine;
    if (session.shared_inputs.size() < input_bytes)
        session.shared_inputs.resize(input_bytes);
    set_params(node, params);
    add_link(session, node, kProduct);
    return true;
}

}  // namespace localspec
