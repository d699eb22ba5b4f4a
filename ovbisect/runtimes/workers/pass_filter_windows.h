// The pass filter's layer for 64-bit Windows. A part of pass_filter.cpp, which lists what a layer provides.
//
// openvino.dll calls its own functions directly, so windows_hooks.py puts a jump at the start of each. OpenVINO is built
// with MSVC and this library with Clang for MinGW, so the few types of MSVC's library that cross are spelled out here.
// Microsoft has kept their layout since 2015. Both sides, and Python, share the UCRT's heap and file descriptors.

#define NOMINMAX
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#undef near
#undef NEAR
#define write _write

#include "windows_runtime.h"

#define MSVC_STRING "?$basic_string@DU?$char_traits@D@std@@V?$allocator@D@2@@std@@"
#define MSVC_NODE "?$shared_ptr@VNode@ov@@@std@@"
#define MSVC_RUN_PASS \
    "?run_pass@Manager@pass@ov@@AEAA_NAEBV?$shared_ptr@VPassBase@pass@ov@@@std@@AEBV?$shared_ptr@VModel@ov@@@5@"

#define APPLY "?apply@MatcherPass@pass@ov@@QEAA_NV" MSVC_NODE "@Z"
#define REGISTER_MATCHER \
    "?register_matcher@MatcherPass@pass@ov@@IEAAXAEBV?$shared_ptr@VMatcher@pattern@pass@ov@@@std@@" \
    "AEBV?$function@$$A6A_NAEAVMatcher@pattern@pass@ov@@@Z@5@AEBV?$EnumMask@W4PassProperty@pass@ov@@@3@@Z"
#define MATCH_VALUE "?match_value@Matcher@pattern@pass@ov@@UEAA_NAEBV?$Output@VNode@ov@@@4@0@Z"
#define DISABLE "?disable@PassConfig@pass@ov@@QEAAXAEBUDiscreteTypeInfo@3@@Z"
#define ENABLE "?enable@PassConfig@pass@ov@@QEAAXAEBUDiscreteTypeInfo@3@@Z"
#define RUN_PASS MSVC_RUN_PASS "@Z"
#define RUN_PASS_WITH_FLAG MSVC_RUN_PASS "_N@Z"

#define EXPORTED __declspec(dllexport)
#define IN_PLACE_OF(symbol)

namespace {

struct Object {
    const void* const* functions;
};

// What the copies of a shared_ptr have in common.
struct Counts {
    void (*const* functions)(Counts*);  // the first destroys the object, and the second these counts
    LONG uses, weaks;                   // all the uses together hold one weak reference

    void drop_weak() {
        if (!InterlockedDecrement(&weaks)) functions[1](this);
    }
    void drop_use() {
        if (InterlockedDecrement(&uses)) return;
        functions[0](this);
        drop_weak();
    }
};

struct Shared {
    Object* object = nullptr;
    Counts* counts = nullptr;

    Shared() = default;
    Shared(Shared&& other) noexcept { std::swap(object, other.object), std::swap(counts, other.counts); }
    ~Shared() {
        if (counts) counts->drop_use();
    }
    Object* get() const { return object; }
    Object& operator*() const { return *object; }
    explicit operator bool() const { return object; }
};

struct Weak {
    Object* object = nullptr;
    Counts* counts = nullptr;

    Weak() = default;
    Weak(const Shared& shared) : object(shared.object), counts(shared.counts) {
        if (counts) InterlockedIncrement(&counts->weaks);
    }
    Weak(Weak&& other) noexcept { *this = std::move(other); }
    Weak& operator=(Weak&& other) noexcept {
        std::swap(object, other.object), std::swap(counts, other.counts);
        return *this;
    }
    ~Weak() {
        if (counts) counts->drop_weak();
    }
    bool expired() const { return !counts || !counts->uses; }
    Shared lock() const {
        Shared locked;
        for (LONG uses; counts && (uses = counts->uses) && !locked;) {
            if (InterlockedCompareExchange(&counts->uses, uses + 1, uses) != uses) continue;
            locked.object = object, locked.counts = counts;
        }
        return locked;
    }
};

// MSVC's allocator aligns a large block, and keeps its true address just before it.
void free_block(void* block, size_t bytes) { std::free(bytes >= 4096 ? static_cast<void**>(block)[-1] : block); }

struct ForeignString {
    union {
        char within[16], *outside;
    };
    size_t size, capacity;

    bool is_outside() const { return capacity >= sizeof within; }
    const char* text() const { return is_outside() ? outside : within; }
};

struct ForeignVector {
    Shared *first, *last, *end_of_room;
};

// A method that returns a class gets the place for it after `this`.
void (*pass_name)(const Object*, ForeignString*);
const ForeignString* (*node_name)(const Object*);
void (*get_ordered_ops)(const Object*, ForeignVector*);
size_t (*input_count)(const Object*);
const Object* (*input_node)(const Object*, size_t);
void (*get_shared_input_node)(const Object*, Shared*, size_t);
const char* (*type_name)(void*, SLIST_HEADER*);
// Returns a function that does what `target` did before it was sent on to `detour`, or null.
void* (*divert)(void* target, void* detour);

bool can_walk_models() { return get_ordered_ops && input_count && input_node && get_shared_input_node && type_name; }

std::vector<Shared> ordered_ops(const Object* model) {
    ForeignVector ops;
    get_ordered_ops(model, &ops);
    std::vector<Shared> taken(std::make_move_iterator(ops.first), std::make_move_iterator(ops.last));
    if (ops.first) free_block(ops.first, (ops.end_of_room - ops.first) * sizeof(Shared));
    return taken;
}

Shared shared_input_node(const Object* node, size_t at) {
    Shared input;
    get_shared_input_node(node, &input, at);
    return input;
}

// So a pass has one name on every system, as a baseline or a --skip-pass needs.
std::string spelled_as_on_linux(std::string type) {
    static const std::pair<std::string_view, std::string_view> spellings[] = {
        {"class ", ""}, {"struct ", ""}, {"enum ", ""}, {"`anonymous namespace'", "(anonymous namespace)"}, {",", ", "},
    };
    for (const auto& [theirs, ours] : spellings) {
        for (size_t at = 0; (at = type.find(theirs, at)) != std::string::npos; at += ours.size()) {
            type.replace(at, theirs.size(), ours);
        }
    }
    return type;
}

std::string name_of_pass(const Object* pass) {
    ForeignString foreign;
    pass_name(pass, &foreign);
    std::string name = foreign.text();
    if (foreign.is_outside()) free_block(foreign.outside, foreign.capacity + 1);
    const bool is_a_type = !name.rfind("class ", 0) || !name.rfind("struct ", 0);  // and not one that it was given
    return is_a_type ? spelled_as_on_linux(std::move(name)) : name;
}

const char* name_of_node(const Object* node) { return node_name(node)->text(); }

// Before an object's virtual functions stands a locator, which has the places in its DLL of itself and of the type.
std::string type_of(const Object& node) {
    struct Locator {
        DWORD signature, offset, constructor_offset, type, hierarchy, self;
    };
    static SLIST_HEADER kept_names;
    const auto* locator = static_cast<const Locator*>(node.functions[-1]);
    const uintptr_t type = reinterpret_cast<uintptr_t>(locator) - locator->self + locator->type;
    const char* name = type_name(reinterpret_cast<void*>(type + sizeof(void*)), &kept_names);
    return spelled_as_on_linux(name ? name : "");
}

// Here the callee destroys an argument that was passed by value.
void drop_argument(Shared* argument) { argument->~Shared(); }

// MSVC's exceptions pass this library's catch blocks and destructors by, but not Windows' own kind of handler.
// Clang can't compile one inside a template.
__declspec(noinline) bool guarded(bool (*run)(void*), void* what, void (*tidy)(void*), void* how) {
    bool result = false;
    __try {
        result = run(what);
    } __finally {
        if (AbnormalTermination()) tidy(how);
    }
    return result;
}

template <typename Run, typename Tidy>
bool run_or_tidy(Run run, Tidy tidy) {
    return guarded([](void* what) { return (*static_cast<Run*>(what))(); }, &run,
                   [](void* how) { (*static_cast<Tidy*>(how))(); }, &tidy);
}

template <typename Function>
bool resolve(HMODULE library, Function& function, const char* symbol) {
    function = reinterpret_cast<Function>(GetProcAddress(library, symbol));
    return function != nullptr;
}

template <typename Hooks>
bool attach(Hooks for_each_hook) {
    const HMODULE library = GetModuleHandleW(L"openvino.dll");
    if (!library || !divert || !pass_name) return false;
    resolve(library, get_ordered_ops,
            "?get_ordered_ops@Model@ov@@QEBA?AV?$vector@V" MSVC_NODE "V?$allocator@V" MSVC_NODE "@2@@std@@XZ");
    resolve(library, input_count, "?get_input_size@Node@ov@@QEBA_KXZ");
    resolve(library, input_node, "?get_input_node_ptr@Node@ov@@QEBAPEAV12@_K@Z");
    resolve(library, get_shared_input_node, "?get_input_node_shared_ptr@Node@ov@@QEBA?AV" MSVC_NODE "_K@Z");
    resolve(GetModuleHandleW(L"vcruntime140.dll"), type_name, "__std_type_info_name");
    for_each_hook([&](const char* symbol, auto& real, auto detour) {
        void* target;
        if (!resolve(library, target, symbol)) return;
        real = reinterpret_cast<decltype(detour)>(divert(target, reinterpret_cast<void*>(detour)));
    });
    return resolve(library, node_name, "?get_friendly_name@Node@ov@@QEBAAEBV" MSVC_STRING "XZ");
}

}  // namespace

// This comes before ovbisect_attach. `name` is PassBase::get_name as it was before any diversion.
extern "C" EXPORTED void ovbisect_lend(decltype(divert) diverter, decltype(pass_name) name) {
    divert = diverter;
    pass_name = name;
}
