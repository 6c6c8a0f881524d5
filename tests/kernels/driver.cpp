// Runs the kernels on tensors that arrive on stdin (driver.py), for builds that Python cannot load: those for
// another CPU, and those with sanitizers. Every tensor gets an allocation of its exact size.
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <functional>

#include "session.h"

using namespace localspec;

extern "C" bool localspec_visit(Tensor *node, bool ask, void *user);

// In place of pages.cpp, whose large mappings would hide an overrun from a sanitizer.
Arena::~Arena() {
    for (const auto &mapping : mappings_)
        std::free(mapping.first);
}
uint8_t *Arena::take(size_t bytes) {
    return static_cast<uint8_t *>(mappings_.emplace_back(std::calloc(bytes, 1), bytes).first);
}
void localspec::release_pages(const void *, size_t) {}

namespace {

void receive(void *into, size_t bytes) {
    if (std::fread(into, 1, bytes, stdin) != bytes)
        std::exit(0);
}

int64_t number() {
    int64_t value;
    receive(&value, sizeof value);
    return value;
}

// Tensors by their address in the sender, with their pointers made ours.
class Tensors {
public:
    void add() {
        Tensor &tensor = tensors_[number()];
        receive(&tensor, sizeof tensor);
        for (Tensor *&source : tensor.src)
            source = ours(source);
        tensor.view_src = ours(tensor.view_src);
        std::vector<char> &data = storage_.emplace_back(number());
        if (!data.empty())
            receive(data.data(), data.size());
        tensor.data = tensor.view_src ? tensor.view_src->data + tensor.view_offs : data.data();
    }
    Tensor *at(int64_t address) { return &tensors_.at(address); }

private:
    Tensor *ours(Tensor *theirs) { return theirs ? at(reinterpret_cast<int64_t>(theirs)) : nullptr; }
    std::map<int64_t, Tensor> tensors_;
    std::deque<std::vector<char>> storage_;
};

void compute(Tensor *node, int threads) {
    CustomParams custom;
    std::memcpy(&custom, node->op_params, sizeof custom);
    std::vector<std::thread> team;
    for (int thread = 0; thread < threads; thread++)
        team.emplace_back(custom.run, node, thread, threads, custom.user);
    for (std::thread &member : team)
        member.join();
}

}  // namespace

int main(int, char **arguments) {
    const Isa *isa = find_isa(arguments[1]);
    if (!isa)
        return 2;
    GgmlIds ids;
    receive(&ids, sizeof ids);
    Session session(*isa, ids, std::atoi(arguments[2]), false);
    Tensors tensors;
    while (true) {
        for (int64_t count = number(); count > 0; count--)
            tensors.add();
        std::vector<Tensor *> nodes(number());
        for (Tensor *&node : nodes)
            localspec_visit(node = tensors.at(number()), true, &session);
        const int threads = static_cast<int>(number());
        if (session.failure || !session.left_to_ggml.empty())
            return 3;
        for (Tensor *node : nodes) {
            const OpIds &ops = ids.ops;
            if (!(node->flags & kComputeFlag) || node->op == ops.view || node->op == ops.reshape ||
                node->op == ops.permute || node->op == ops.transpose)
                continue;
            if (node->op != ops.custom)
                return 3;
            compute(node, threads);
        }
        std::fwrite(nodes.back()->data, 1, number(), stdout);
        std::fflush(stdout);
    }
}
