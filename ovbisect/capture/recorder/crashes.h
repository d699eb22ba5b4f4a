// Tells a crash in OpenVINO from one in the program's own code, which may run while a call does.
// Either kind leaves an empty file of its own name. The signal then ends the program as it would have.

#pragma once

#include <dlfcn.h>
#include <execinfo.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace crashes {

inline char mark[PATH_MAX], other_mark[PATH_MAX];
inline bool (*is_in_a_call)();

inline bool starts_with(const char* name, const char* start) { return strncmp(name, start, strlen(start)) == 0; }

// These work for whoever calls them.
inline bool is_a_helper(const char* library) {
    for (const char* start : {"libc.", "libc-", "libm.", "libm-", "libpthread", "libstdc++", "libgcc_s", "libtbb"})
        if (starts_with(library, start)) return true;
    return false;
}

inline bool is_in_openvino(void* instruction, const void* address) {
    if (is_in_a_call()) return true;
    void* frames[64];
    void** const end = frames + backtrace(frames, 64);
    for (void** frame = std::find(frames, end, instruction); frame != end; ++frame) {
        Dl_info found;
        // Kernels are generated, and so belong to no library. Outside a call they run only on OpenVINO's own threads.
        if (!dladdr(*frame, &found)) return *frame != address && syscall(SYS_gettid) != getpid();
        const char* slash = strrchr(found.dli_fname, '/');
        const char* library = slash ? slash + 1 : found.dli_fname;
        if (!is_a_helper(library)) return starts_with(library, "libopenvino");
    }
    return false;
}

inline void on_signal(int number, siginfo_t* info, void* context) {
    alarm(10);  // a crash may hold a lock that unwinding needs, and must not become a hang
    const auto instruction = reinterpret_cast<void*>(static_cast<ucontext_t*>(context)->uc_mcontext.gregs[REG_RIP]);
    close(creat(info->si_code != SI_USER && is_in_openvino(instruction, info->si_addr) ? mark : other_mark, 0600));
    signal(number, SIG_DFL);
    raise(number);
}

// A program that handles one of these signals itself, as Java does, keeps its handler.
inline void watch(bool (*tells_if_in_a_call)()) {
    const char* folder = getenv("OVBISECT_CRASHES");
    if (!folder || snprintf(mark, sizeof mark, "%s/in-openvino", folder) >= int(sizeof mark)) return;
    snprintf(other_mark, sizeof other_mark, "%s/elsewhere", folder);
    is_in_a_call = tells_if_in_a_call;
    void* frame;
    backtrace(&frame, 1);  // its first use loads a library, which a handler must not do
    struct sigaction ours = {}, theirs;
    ours.sa_sigaction = on_signal;
    // The handler stays until a mark is written, since the threads of one kernel often crash together.
    ours.sa_flags = SA_SIGINFO | SA_ONSTACK;
    for (const int number : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT})
        if (sigaction(number, nullptr, &theirs) == 0 && theirs.sa_handler == SIG_DFL) sigaction(number, &ours, nullptr);
}

}  // namespace crashes
