#include "runs.h"

#include <algorithm>
#include <stdexcept>

namespace localspec {
namespace {

constexpr uint16_t kMinusInfinityF16 = 0xfc00;
constexpr int kMaxUnmatched = 16;

struct Column {
    uint64_t written_at;
    int32_t index, cell;
};

// Adds a token to the run if all of its cells but the last few are listed there in a row.
bool extend(Run &run, const std::vector<int32_t> &cells) {
    const auto first = std::find(run.cells.begin(), run.cells.end(), cells[0]);
    const auto [unmatched, past_match] = std::mismatch(cells.begin(), cells.end(), first, run.cells.end());
    if (first == run.cells.end() || cells.end() - unmatched > kMaxUnmatched)
        return false;
    Window window = {static_cast<int32_t>(first - run.cells.begin()),
                     static_cast<int32_t>(past_match - run.cells.begin()), static_cast<int32_t>(run.extras.size()), 0};
    int32_t next = window.end;
    for (auto cell = unmatched; cell != cells.end(); ++cell) {
        const auto index =
            static_cast<int32_t>(std::find(run.cells.begin() + next, run.cells.end(), *cell) - run.cells.begin());
        if (index == static_cast<int32_t>(run.cells.size()))
            run.cells.push_back(*cell);
        if (index == window.end && window.extra_count == 0) {
            window.end++;
        } else {
            run.extras.push_back(index);
            window.extra_count++;
        }
        next = index + 1;
    }
    run.windows.push_back(window);
    return true;
}

}  // namespace

std::vector<Run> find_runs(const Cache &keys, const Tensor *mask, const Tensor *cell_lists) {
    std::vector<Run> runs;
    std::vector<Column> columns;
    std::vector<int32_t> cells;
    for (int64_t slice = 0; slice < mask->ne[3]; slice++) {
        // The mask's columns are the cache's cells, or the entries of this slice's list of them.
        const auto *listed =
            cell_lists ? reinterpret_cast<const int32_t *>(cell_lists->data + slice * cell_lists->nb[1]) : nullptr;
        columns.clear();
        for (int32_t index = 0; index < mask->ne[0]; index++) {
            const int32_t cell = listed ? listed[index] : index;
            if (cell >= 0)
                columns.push_back({keys.written_at.at(cell), index, cell});
        }
        const auto earlier = [](const Column &a, const Column &b) { return a.written_at < b.written_at; };
        if (!std::is_sorted(columns.begin(), columns.end(), earlier))
            std::stable_sort(columns.begin(), columns.end(), earlier);

        for (int64_t t = 0; t < mask->ne[1]; t++) {
            const auto *row = reinterpret_cast<const uint16_t *>(mask->data + t * mask->nb[1] + slice * mask->nb[3]);
            cells.clear();
            for (const Column &column : columns)
                if (row[column.index] != kMinusInfinityF16)
                    cells.push_back(column.cell);
            if (cells.empty())
                throw std::domain_error("a token attends to nothing");
            const auto count = static_cast<int32_t>(cells.size());
            if (t == 0 || !extend(runs.back(), cells))
                runs.push_back({static_cast<int>(slice * mask->ne[1] + t), cells, {{0, count, 0, 0}}, {}});
        }
    }
    return runs;
}

}  // namespace localspec
