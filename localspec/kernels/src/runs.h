// Lists, from a batch's attention mask, each token's cache cells in position order.
#pragma once

#include <vector>

#include "cache.h"

namespace localspec {

// Consecutive tokens of a batch that attend to nearly the same cells, and so can share a pass over them.
struct Run {
    int first_token;
    std::vector<int32_t> cells;
    std::vector<Window> windows;  // one a token
    std::vector<int32_t> extras;
};

std::vector<Run> find_runs(const Cache &keys, const Tensor *mask, const Tensor *cell_lists);

}  // namespace localspec
