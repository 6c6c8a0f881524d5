// Lists, from a batch's attention mask, each token's cache cells in position order.
#pragma once

#include <vector>

#include "cache.h"

namespace localspec {

// Consecutive tokens of a batch that attend to one list of cells. Each one's last cell is listed after the one before's.
struct Run {
    int first_token;
    std::vector<int32_t> cells;
    std::vector<Window> windows;  // one a token
};

std::vector<Run> find_runs(const Cache &keys, const Tensor *mask, const Tensor *cell_lists);

}  // namespace localspec
