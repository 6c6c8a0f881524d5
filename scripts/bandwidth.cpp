// Prints the highest rate, in bytes a second, at which THREADS threads read from memory.
//
// It is a ceiling for the kernels, so it tries every way of reading that they use: several streams, and prefetching.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include "../localspec/kernels/src/pages.cpp"

using Clock = std::chrono::steady_clock;

constexpr size_t kLineBytes = 64;
constexpr size_t kTotalBytes = size_t{1} << 30;
constexpr size_t kPieceBytes = size_t{1} << 22;
// Streams start at different places in the caches' sets.
constexpr size_t kStaggerBytes = 9 * kLineBytes;
constexpr int kTimings = 2;

// Reads a byte of each cache line, and returns how many bytes that brought from memory.
template <size_t Streams, size_t Ahead> size_t read_piece(const uint8_t *data) {
    constexpr size_t stream_bytes = kPieceBytes / Streams - kStaggerBytes;
    uint64_t sum = 0;
    for (size_t at = 0; at < stream_bytes; at += kLineBytes)
        for (size_t stream = 0; stream < Streams; stream++) {
            if (Ahead)
                __builtin_prefetch(data + stream * stream_bytes + at + Ahead);
            sum += data[stream * stream_bytes + at];
        }
    [[maybe_unused]] volatile uint64_t kept = sum;
    return Streams * stream_bytes;
}

// Threads take pieces as they get to them, so that a slower core does not set the time.
double bytes_per_second(size_t (*read)(const uint8_t *), const uint8_t *data, int threads) {
    std::atomic<int> ready{0};
    std::atomic<size_t> next{0};
    std::atomic<size_t> bytes{0};
    const auto work = [&] {
        for (size_t at; (at = next.fetch_add(kPieceBytes)) < kTotalBytes;)
            bytes += read(data + at);
    };
    std::vector<std::thread> team;
    for (int t = 1; t < threads; t++)
        team.emplace_back([&] {
            ready++;
            while (ready < threads)
                std::this_thread::yield();
            work();
        });
    while (ready < threads - 1)
        std::this_thread::yield();
    const auto start = Clock::now();
    ready++;
    work();
    for (std::thread &member : team)
        member.join();
    return bytes / std::chrono::duration<double>(Clock::now() - start).count();
}

int main(int, char **arguments) {
    const int threads = std::atoi(arguments[1]);
    localspec::Arena arena;  // the same kind of pages as the weights
    uint8_t *data = arena.take(kTotalBytes + kPieceBytes);
    std::memset(data, 1, kTotalBytes);
    double best = 0;
    for (int timing = 0; timing < kTimings; timing++)
        for (auto read : {read_piece<1, 0>, read_piece<2, 0>, read_piece<4, 0>, read_piece<8, 0>, read_piece<1, 4096>,
                          read_piece<2, 2048>, read_piece<4, 512>, read_piece<4, 2048>, read_piece<8, 512>})
            best = std::max(best, bytes_per_second(read, data, threads));
    std::printf("%f\n", best);
}
