// bcryptprimitives.dll for Wine 8, which lacks it. Wheels that are written in Rust import this one function.
#include <windows.h>

#include <ntsecapi.h>

extern "C" __declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *bytes, SIZE_T count) {
    return RtlGenRandom(bytes, static_cast<ULONG>(count));
}
