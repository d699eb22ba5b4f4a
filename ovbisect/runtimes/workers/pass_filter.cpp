// Logs and vetoes the graph rewrites of a stock OpenVINO.
//
// libopenvino calls MatcherPass::apply and Manager::run_pass through its PLT, so the definitions here take
// their place when this library is loaded first. It uses no OpenVINO header, and OpenVINO's strings are
// only ever read through their first word, which points at the characters in both of libstdc++'s ABIs.
//
// The log is a series of records of three NUL-terminated fields: a kind, a name, and a node's name.

#include <cxxabi.h>
#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>
#include <typeinfo>
#include <vector>

#define APPLY "_ZN2ov4pass11MatcherPass5applyESt10shared_ptrINS_4NodeEE"
#define RUN_PASS "_ZN2ov4pass7Manager8run_passERKSt10shared_ptrINS0_8PassBaseEERKS2_INS_5ModelEE"

namespace {

struct Object {  // a Node, a PassBase or a Model
    virtual ~Object();
};
using Shared = std::shared_ptr<Object>;

void (*destroy_string)(void*);
struct ForeignString {
    const char* text;
    char rest[24];
    ~ForeignString() { destroy_string(this); }
};

// A shared_ptr argument is passed by address, whether it is declared by value or by reference.
bool (*real_apply)(Object*, Shared*);
bool (*real_run_pass)(Object*, Shared*, Shared*);
bool (*real_run_pass_with_flag)(Object*, Shared*, Shared*, bool);
ForeignString (*name_of_pass)(const Object*);
const ForeignString& (*name_of_node)(const Object*);
std::vector<Shared> (*ordered_ops)(const Object*);
size_t (*input_count)(const Object*);
const Object* (*input_node)(const Object*, size_t);

int find_openvino(dl_phdr_info* library, size_t, void* handle) {
    if (!std::strstr(library->dlpi_name, "/libopenvino.so")) return 0;
    *static_cast<void**>(handle) = dlopen(library->dlpi_name, RTLD_NOW | RTLD_NOLOAD);
    return 1;
}

template <typename Function>
bool resolve(void* library, Function& function, const char* symbol) {
    function = reinterpret_cast<Function>(dlsym(library, symbol));
    return function != nullptr;
}

// Python loads OpenVINO locally, so its functions are found through its own handle.
bool attach() {
    void* library = nullptr;
    dl_iterate_phdr(find_openvino, &library);
    if (!library) return false;
    resolve(library, ordered_ops, "_ZNK2ov5Model15get_ordered_opsEv");
    resolve(library, input_count, "_ZNK2ov4Node14get_input_sizeEv");
    resolve(library, input_node, "_ZNK2ov4Node18get_input_node_ptrEm");
    resolve(library, real_run_pass, RUN_PASS);
    resolve(library, real_run_pass_with_flag, RUN_PASS "b");
    const bool has_names =
        (resolve(library, name_of_pass, "_ZNK2ov4pass8PassBase8get_nameB5cxx11Ev") &&
         resolve(library, name_of_node, "_ZNK2ov4Node17get_friendly_nameB5cxx11Ev") &&
         resolve(library, destroy_string, "_ZNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEED1Ev")) ||
        (resolve(library, name_of_pass, "_ZNK2ov4pass8PassBase8get_nameEv") &&
         resolve(library, name_of_node, "_ZNK2ov4Node17get_friendly_nameEv") &&
         resolve(library, destroy_string, "_ZNSsD1Ev"));
    return resolve(library, real_apply, APPLY) && has_names && (real_run_pass || real_run_pass_with_flag);
}

// Passes run before the filter is ever armed, as when a model is read.
bool attached() {
    static const bool found = attach();
    return found;
}

struct Skip {
    std::string pass, node;  // an empty node means everywhere
};
int log_file = -1;
std::vector<Skip> skips;
std::string watched;
thread_local const Object* current_model;

void record(char kind, const std::string& name, const std::string& node = "") {
    const std::string line = std::string{kind, '\0'} + name + '\0' + node + '\0';
    // Unbuffered, so that the log survives a crash.
    if (write(log_file, line.data(), line.size()) < 0) log_file = -1;
}

std::string without_namespace(const std::string& name) {
    const auto at = name.rfind("::", name.find('<'));
    return at == std::string::npos ? name : name.substr(at + 2);
}

bool is_vetoed(const std::string& pass, const std::string& node) {
    const std::string name = without_namespace(pass);
    for (const Skip& skip : skips) {
        if (skip.pass == name && (skip.node.empty() || skip.node == node)) {
            record('V', pass, node);
            return true;
        }
    }
    return false;
}

std::string address(const Object* node) { return std::to_string(reinterpret_cast<size_t>(node)); }

// Logs each op's type, and then its address, those of its inputs, a colon and its name.
// Holds no node once it returns: a node that is kept alive still counts as a consumer of its inputs.
void record_ops(char kind) {
    if (!current_model || !ordered_ops || !input_count || !input_node) return;
    for (const Shared& node : ordered_ops(current_model)) {
        const Object& object = *node;
        char* type = abi::__cxa_demangle(typeid(object).name(), nullptr, nullptr, nullptr);
        std::string links = address(&object);
        for (size_t at = 0; at < input_count(&object); ++at) links += ' ' + address(input_node(&object, at));
        record(kind, type ? type : "", links + ':' + name_of_node(&object).text);
        std::free(type);
    }
}

template <typename Run>
bool filter_pass(const Shared& pass, const Shared& model, Run run) {
    if (!attached() || log_file < 0) return run();
    const std::string name = name_of_pass(pass.get()).text;
    if (is_vetoed(name, "")) return false;
    struct Scope {  // ends in order when a pass throws, too
        const std::string& name;
        const Object* outer;
        bool changed;
        ~Scope() {
            current_model = outer;
            record(changed ? 'C' : 'E', name);
        }
    } scope{name, current_model, false};
    current_model = model.get();
    record('P', name);
    return scope.changed = run();
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

bool apply(Object*, Shared*) asm(APPLY);
bool apply(Object* matcher, Shared* node) {
    if (!attached() || log_file < 0) return real_apply(matcher, node);
    // Copied first, since a rewrite hands the name on to the new node.
    const std::string root = name_of_node(node->get()).text;
    bool is_watched = false;
    if (!skips.empty() || !watched.empty()) {
        const std::string pass = name_of_pass(matcher).text;
        if (is_vetoed(pass, root)) return false;
        is_watched = without_namespace(pass) == watched;
    }
    if (is_watched) {
        record('W', watched, root);
        record_ops('B');
    }
    // A matcher that throws counts as having rewritten, since skipping it may be the cure.
    bool rewrote = true;
    struct Outcome {
        const Object* matcher;
        const std::string& root;
        const bool& rewrote;
        ~Outcome() {
            if (rewrote) record('R', name_of_pass(matcher).text, root);
        }
    } outcome{matcher, root, rewrote};
    rewrote = real_apply(matcher, node);
    if (rewrote && is_watched) record_ops('A');
    return rewrote;
}

bool run_pass(Object*, Shared*, Shared*) asm(RUN_PASS);
bool run_pass(Object* manager, Shared* pass, Shared* model) {
    return filter_pass(*pass, *model, [&] { return real_run_pass(manager, pass, model); });
}

// Releases up to 2026.0 have a third argument.
bool run_pass_with_flag(Object*, Shared*, Shared*, bool) asm(RUN_PASS "b");
bool run_pass_with_flag(Object* manager, Shared* pass, Shared* model, bool flag) {
    return filter_pass(*pass, *model, [&] { return real_run_pass_with_flag(manager, pass, model, flag); });
}

// Whether OpenVINO, which must be loaded by now, has all the functions that logging needs.
bool ovbisect_attach() { return attached(); }

// Start logging to `file`, with no skips; or stop, if it is -1. The ops around each rewrite by `watch` are logged.
void ovbisect_arm(int file, const char* watch) {
    log_file = file;
    watched = watch;
    skips.clear();
}

void ovbisect_skip(const char* pass, const char* node) { skips.push_back({pass, node}); }

}  // extern "C"
#pragma GCC visibility pop
