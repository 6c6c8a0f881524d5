// Prints the most bytes a second that THREADS threads read from memory, over several ways of reading.
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include "../localspec/kernels/src/pages.cpp"

// One word of each cache line, from several places at once: a core reads a few streams faster than one.
uint64_t read_lines(const uint8_t *data, size_t bytes, size_t streams) {
    const size_t stream_bytes = bytes / streams - 9 * 64;
    uint64_t sum = 0;
    for (size_t at = 0; at < stream_bytes; at += 64)
        for (size_t stream = 0; stream < streams; stream++)
            sum += data[stream * stream_bytes + at];
    return sum;
}

int main(int, char **arguments) {
    const size_t threads = std::atoi(arguments[1]), share = (size_t{1} << 30) / threads / 4096 * 4096;
    localspec::Arena arena;  // the same kind of pages as the weights
    uint8_t *data = arena.take(threads * share);
    std::memset(data, 1, threads * share);
    double best = 0;
    for (size_t streams : {1, 2, 4, 8}) {
        const auto start = std::chrono::steady_clock::now();
        std::vector<std::thread> team;
        for (size_t t = 0; t < threads; t++)
            team.emplace_back(
                [=] { [[maybe_unused]] volatile uint64_t kept = read_lines(data + t * share, share, streams); });
        for (std::thread &member : team)
            member.join();
        best = std::max(
            best, threads * share / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    std::printf("%f\n", best);
}
