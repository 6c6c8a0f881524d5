// Which instruction sets this CPU, and its operating system, can run.
#include <cstring>

#include "isa.h"

#if defined(LOCALSPEC_X86) && defined(_MSC_VER)
#include <intrin.h>
#elif defined(LOCALSPEC_X86)
#include <cpuid.h>
#endif

namespace localspec {

#ifdef LOCALSPEC_X86
namespace {

struct Registers {
    unsigned eax, ebx, ecx, edx;
};

Registers cpuid(unsigned leaf, unsigned subleaf) {
    Registers r = {};
#ifdef _MSC_VER
    __cpuidex(reinterpret_cast<int *>(&r), leaf, subleaf);
#else
    __cpuid_count(leaf, subleaf, r.eax, r.ebx, r.ecx, r.edx);
#endif
    return r;
}

// The register files that the operating system saves.
unsigned saved_registers() {
#ifdef _MSC_VER
    return static_cast<unsigned>(_xgetbv(0));
#else
    unsigned low, high;
    asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
#endif
}

bool has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

bool has_avx2() {
    constexpr unsigned kFma = 1 << 12, kOsXsave = 1 << 27, kF16c = 1 << 29, kAvx2Bit = 1 << 5, kYmm = 0x06;
    return cpuid(0, 0).eax >= 7 && has(cpuid(1, 0).ecx, kFma | kOsXsave | kF16c) && has(saved_registers(), kYmm) &&
           has(cpuid(7, 0).ebx, kAvx2Bit);
}

bool has_avx512() {
#ifdef LOCALSPEC_EMULATE
    return true;
#endif
    constexpr unsigned kF = 1 << 16, kDq = 1 << 17, kBw = 1 << 30, kVl = 1u << 31, kVnni = 1 << 11, kZmm = 0xe0;
    return has_avx2() && has(saved_registers(), kZmm) && has(cpuid(7, 0).ebx, kF | kDq | kBw | kVl) && has(cpuid(7, 0).ecx, kVnni);
}

}  // namespace
#endif

const Isa *find_isa([[maybe_unused]] const char *name) {
#ifdef LOCALSPEC_X86
    if (!std::strcmp(name, "avx2") && has_avx2()) return &kAvx2;
    if (!std::strcmp(name, "avx512") && has_avx512()) return &kAvx512;
#endif
    return nullptr;
}

}  // namespace localspec
