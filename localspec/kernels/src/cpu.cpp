// Which instruction sets this CPU, and its operating system, can run.
#include <cstring>

#include "isa.h"

#if defined(LOCALSPEC_AVX2) || defined(LOCALSPEC_AVXVNNI) || defined(LOCALSPEC_AVX512)
#define LOCALSPEC_X86
#endif

#if defined(LOCALSPEC_X86) && defined(_MSC_VER)
#include <intrin.h>
#elif defined(LOCALSPEC_X86)
#include <cpuid.h>
#elif defined(LOCALSPEC_NEON) && defined(_WIN32)
#include <windows.h>
#elif defined(LOCALSPEC_NEON) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(LOCALSPEC_NEON) && defined(__linux__)
#include <sys/auxv.h>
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
    constexpr unsigned kFma = 1 << 12;
    constexpr unsigned kOsXsave = 1 << 27;
    constexpr unsigned kF16c = 1 << 29;
    constexpr unsigned kAvx2Bit = 1 << 5;
    constexpr unsigned kYmm = 0x06;
    return cpuid(0, 0).eax >= 7 && has(cpuid(1, 0).ecx, kFma | kOsXsave | kF16c) && has(saved_registers(), kYmm) &&
           has(cpuid(7, 0).ebx, kAvx2Bit);
}

#ifdef LOCALSPEC_EMULATE
constexpr bool kEmulated = true;
#else
constexpr bool kEmulated = false;
#endif

[[maybe_unused]] bool has_avxvnni() {
    constexpr unsigned kVnni = 1 << 4;
    return has_avx2() && (kEmulated || (cpuid(7, 0).eax >= 1 && has(cpuid(7, 1).eax, kVnni)));
}

[[maybe_unused]] bool has_avx512() {
    constexpr unsigned kF = 1 << 16;
    constexpr unsigned kDq = 1 << 17;
    constexpr unsigned kBw = 1 << 30;
    constexpr unsigned kVl = 1u << 31;
    constexpr unsigned kVnni = 1 << 11;
    constexpr unsigned kZmm = 0xe0;
    return has_avx2() && (kEmulated || (has(saved_registers(), kZmm) && has(cpuid(7, 0).ebx, kF | kDq | kBw | kVl) &&
                                        has(cpuid(7, 0).ecx, kVnni)));
}

#ifdef LOCALSPEC_AVX512
const Isa *best_avx512() {
#ifdef LOCALSPEC_AVX512BF16
    constexpr unsigned kBf16 = 1 << 5;
    static const Isa with_bf16 = [](Isa isa) { return isa.paired_bf16 = &kAvx512Bf16, isa; }(kAvx512);
    if (cpuid(7, 0).eax >= 1 && has(cpuid(7, 1).eax, kBf16))
        return &with_bf16;
#endif
    return &kAvx512;
}
#endif

}  // namespace
#endif

#ifdef LOCALSPEC_NEON
static bool has_dot_product() {
#if defined(_WIN32)
    constexpr DWORD kDotProduct = 43;  // PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE, which older headers lack
    return IsProcessorFeaturePresent(kDotProduct);
#elif defined(__APPLE__)
    int present = 0;
    size_t size = sizeof present;
    return sysctlbyname("hw.optional.arm.FEAT_DotProd", &present, &size, nullptr, 0) == 0 && present;
#elif defined(__linux__)
    constexpr unsigned long kDotProduct = 1 << 20;  // HWCAP_ASIMDDP
    return getauxval(AT_HWCAP) & kDotProduct;
#else
    return false;
#endif
}
#endif

const Isa *find_isa([[maybe_unused]] const char *name) {
#ifdef LOCALSPEC_AVX2
    if (!std::strcmp(name, "avx2") && has_avx2())
        return &kAvx2;
#endif
#ifdef LOCALSPEC_AVXVNNI
    if (!std::strcmp(name, "avxvnni") && has_avxvnni())
        return &kAvxVnni;
#endif
#ifdef LOCALSPEC_AVX512
    if (!std::strcmp(name, "avx512") && has_avx512())
        return best_avx512();
#endif
#ifdef LOCALSPEC_NEON
    if (!std::strcmp(name, "neon") && has_dot_product())
        return &kNeon;
#endif
    return nullptr;
}

}  // namespace localspec
