// Memory for repacked weights and recurrent states.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace localspec {

// Zeroed memory on huge pages where the system has them, freed all at once.
class Arena {
public:
    Arena() = default;
    Arena(const Arena &) = delete;
    ~Arena();
    uint8_t *take(size_t bytes);  // null when the system has no more

private:
    std::vector<std::pair<void *, size_t>> mappings_;
    uint8_t *next_ = nullptr;
    size_t left_ = 0;
};

// Drops pages from this process. Those of a file mapping come back from the file, and others may come back zeroed.
void release_pages(const void *data, size_t bytes);

}  // namespace localspec
