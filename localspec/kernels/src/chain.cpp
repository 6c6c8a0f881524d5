#include "chain.h"

#include <algorithm>

#include "session.h"

namespace localspec {
namespace {

void run_chain(Tensor *first, int thread, int threads, void *user) {
    Session &session = *static_cast<Session *>(user);
    const Worker worker = {thread, std::min(threads, session.team.size())};
    if (worker.index >= worker.count)
        return;
    if (worker.index == 0) {
        session.open_chain = nullptr;
        session.runs_are_spent = true;
    }
    if (session.failure)
        return;
    for (const Link &link : session.chains.find(first)->second) {
        if (link.waits)
            session.team.wait(worker);
        link.operation->run(session, link.node, worker);
    }
}

bool overlap(const Tensor *a, const Tensor *b) {
    const auto end_of = [](const Tensor *floats) {
        const char *last = floats->data;
        for (int axis = 0; axis < 4; axis++)
            last += (floats->ne[axis] - 1) * floats->nb[axis];
        return last + sizeof(float);
    };
    return a->data < end_of(b) && b->data < end_of(a);
}

bool have_one_shape(const Tensor *a, const Tensor *b) { return std::equal(a->ne, a->ne + 4, b->ne); }

// Whether no worker's rows of the one node's result lie where another worker works on the other node.
bool writes_apart(const Tensor *writer, const Tensor *other) {
    const auto is_apart = [&](const Tensor *used) {
        if (!used || !overlap(writer, used))
            return true;
        return used->data == writer->data && have_one_shape(used, writer) &&
               std::equal(used->nb, used->nb + 4, writer->nb);
    };
    return is_apart(other) && std::all_of(std::begin(other->src), std::end(other->src), is_apart);
}

bool must_wait(const Chain &chain, const Tensor *node, const Operation &operation) {
    for (auto link = chain.rbegin(); link != chain.rend(); ++link) {
        if (!operation.splits_by_row || !link->operation->splits_by_row || !have_one_shape(node, link->node))
            return true;
        if (!writes_apart(node, link->node) || !writes_apart(link->node, node))
            return true;
        if (link->waits)
            break;
    }
    return false;
}

}  // namespace

void add_link(Session &session, Tensor *node, const Operation &operation) {
    const bool is_first = !session.open_chain;
    if (is_first) {
        session.open_chain = &session.chains[node];
        session.open_chain->clear();
    }
    // This can throw, so it comes before the node is changed.
    Chain &chain = *session.open_chain;
    chain.push_back({node, &operation, must_wait(chain, node, operation)});

    constexpr int kEveryThread = -1;
    const CustomParams custom = {run_chain, kEveryThread, &session};
    node->op = session.ids.ops.custom;
    std::memcpy(node->op_params, &custom, sizeof custom);
    if (!is_first)
        node->flags &= ~kComputeFlag;
    if (operation.prepare)
        operation.prepare(session, node);
}

bool resume_chain(Session &session, Tensor *node) {
    const CustomOp ours = run_chain;
    if (node->op != session.ids.ops.custom || std::memcmp(node->op_params, &ours, sizeof ours) != 0)
        return false;
    session.open_chain = nullptr;
    for (const Link &link : session.chains.at(node))
        if (link.operation->prepare)
            link.operation->prepare(session, link.node);
    return true;
}

}  // namespace localspec
