// The library in LD_PRELOAD. Programs call OpenVINO through their PLT, so the definitions here take its place.
//
// It enters every process that the program starts, so it needs nothing but libc: loading the system's libstdc++ first
// would break a program that brings a newer one. The recorder is loaded only once OpenVINO is called.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "hooks.h"

// The Python wrappers look for this, and stay out if it is there.
const int ovbisect_shim_is_loaded = 1;

static char *capture_folder, *recorder_path;
static size_t budget;
static void* libopenvino;
static Intercept intercept;

// A program may clear its environment before it comes to OpenVINO.
__attribute__((constructor)) static void read_environment(void) {
    const char *folder = getenv("OVBISECT_CAPTURE"), *recorder = getenv("OVBISECT_RECORDER_LIBRARY");
    const char* calls = getenv("OVBISECT_CALLS");
    if (folder && recorder && calls) {
        budget = atol(calls);
        capture_folder = strdup(folder);
        recorder_path = strdup(recorder);
    }
}

static int find_openvino(struct dl_phdr_info* library, size_t size, void* path) {
    if (!strstr(library->dlpi_name, "/libopenvino.so") && !strstr(library->dlpi_name, "/libopenvino-")) return 0;
    *(const char**)path = library->dlpi_name;
    return 1;
}

static void start(void) {
    const char* path = NULL;
    dl_iterate_phdr(find_openvino, &path);
    // Python loads it locally, where RTLD_NEXT doesn't look.
    libopenvino = path ? dlopen(path, RTLD_NOW | RTLD_NOLOAD) : RTLD_NEXT;
    void* recorder = capture_folder ? dlopen(recorder_path, RTLD_NOW | RTLD_LOCAL) : NULL;
    void (*open_capture)(const char*, size_t) = recorder ? dlsym(recorder, "ovbisect_open_capture") : NULL;
    if (open_capture) {
        open_capture(capture_folder, budget);
        intercept = dlsym(recorder, "ovbisect_intercept");
    }
}

static void* pass_on(enum Kind kind, const char* symbol, Function* known, void** words) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    Function real = __atomic_load_n(known, __ATOMIC_RELAXED);
    if (!real) {
        real = dlsym(libopenvino, symbol);
        __atomic_store_n(known, real, __ATOMIC_RELAXED);
    }
    if (intercept) return intercept(kind, real, words, libopenvino);
    return real(words[0], words[1], words[2], words[3], words[4], words[5]);
}

// C++ takes a pointer to a member function for a virtual one if its address is odd, so each is aligned.
#define DEFINE(name, kind, symbol)                                         \
    void* name(void*, void*, void*, void*, void*, void*) __asm__(symbol);  \
    __attribute__((aligned(16)))                                           \
    void* name(void* a, void* b, void* c, void* d, void* e, void* f) {     \
        static Function real;                                              \
        void* words[] = {a, b, c, d, e, f};                                \
        return pass_on(kind, symbol, &real, words);                        \
    }
#define NUMBERED(number, kind, symbol) DEFINE(hook_##number, kind, symbol)
#define EXPANDED(number, kind, symbol) NUMBERED(number, kind, symbol)
#define HOOK(kind, symbol) EXPANDED(__COUNTER__, kind, symbol)

#include "symbols.h"
