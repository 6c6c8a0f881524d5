// Force-included in llama.cpp's CPU backend: Debian 12's MinGW headers predate throttling a single thread.
#define THREAD_POWER_THROTTLING_STATE PROCESS_POWER_THROTTLING_STATE
#define THREAD_POWER_THROTTLING_CURRENT_VERSION 1
#define THREAD_POWER_THROTTLING_EXECUTION_SPEED 1
