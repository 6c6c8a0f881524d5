// How the threads of one operation share its work. chain.cpp waits between operations.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace localspec {

// Cuts `total` into the fewest parts of at most `max_size`, of nearly equal size, and calls `use(first, count)` for
// each.
template <class Use> void split_evenly(int total, int max_size, Use &&use) {
    for (int parts = (total + max_size - 1) / max_size, done = 0; parts > 0; parts--) {
        const int count = (total - done) / parts;
        use(done, count);
        done += count;
    }
}

struct Worker {
    int index, count;
    // Where a worker's even share of `units` begins.
    int64_t share_begin(int64_t units, int of) const { return units * of / count; }
};

class Team {
public:
    explicit Team(int threads) : members_(threads) {}
    int size() const { return static_cast<int>(members_.size()); }

    // Runs every unit once. A worker goes through its own share in order, which keeps prefetching simple, and
    // then takes what slower cores have not reached. Two calls need a `wait` or an operation's end between them.
    template <class Run> void share(Worker worker, int64_t units, Run &&run) {
        const int side = members_[worker.index].flip();
        for (int absent = worker.count; worker.index == 0 && absent < size(); absent++)
            members_[absent].flip();
        for (int turn = 0; turn < worker.count; turn++) {
            const int owner = (worker.index + turn) % worker.count;
            const int64_t begin = worker.share_begin(units, owner);
            const int64_t size = worker.share_begin(units, owner + 1) - begin;
            auto &taken = members_[owner].taken[side].value;
            for (int64_t left; (left = size - taken.load(std::memory_order_relaxed)) > 0;) {
                // Each claim stalls the core's stream of weights, so claims start large.
                const int64_t claim = (left + 2) / 3;
                const int64_t first = taken.fetch_add(claim, std::memory_order_relaxed);
                for (int64_t unit = first; unit < std::min(first + claim, size); unit++)
                    run(begin + unit);
            }
        }
    }

    void wait(Worker worker) {
        // One word counts the arrivals and, above them, the waits that have ended, so one cache line moves.
        std::atomic<int64_t> &state = waits_.value;
        const int64_t before = state.fetch_add(1, std::memory_order_acq_rel);
        if (before % kEnded + 1 == worker.count)
            return state.store(before + 1 - worker.count + kEnded, std::memory_order_release);
        for (int64_t spins = 0; state.load(std::memory_order_acquire) / kEnded == before / kEnded; spins++)
            if (spins > kSpinsBeforeYield)
                std::this_thread::yield();
    }

private:
    static constexpr int kSpinsBeforeYield = 20000;
    static constexpr int64_t kEnded = 1 << 16;
    struct alignas(128) Counter {
        std::atomic<int64_t> value{0};
    };
    // Calls use the two counters in turn, so the idle one can be cleared without waiting for anyone.
    struct Member {
        Counter taken[2];
        int side = 0;

        int flip() {
            taken[side].value.store(0, std::memory_order_relaxed);
            return side ^= 1;
        }
    };
    std::vector<Member> members_;
    Counter waits_;
};

}  // namespace localspec
