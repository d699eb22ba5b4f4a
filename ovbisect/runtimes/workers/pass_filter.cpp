// Logs and vetoes the graph rewrites of a stock OpenVINO, by standing in for MatcherPass::apply and Manager::run_pass.
// It uses no OpenVINO header.
//
// The log is a series of records of three NUL-terminated fields: a kind, a name, and a node's name.
//
// All that differs between systems is in a layer, which provides:
//   Object, Shared, Weak   a Node, a PassBase or a Model; and OpenVINO's shared_ptr and weak_ptr to one
//   name_of_pass, name_of_node, type_of
//   ordered_ops, input_count, input_node, shared_input_node, which may be called if can_walk_models()
//   drop_argument          for a shared_ptr that came by value and is not passed on
//   run_or_tidy            calls its second function if the first throws
//   attach, IN_PLACE_OF    which lead OpenVINO's calls here; and the symbols of the functions that are replaced

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#ifdef _WIN32
#include "pass_filter_windows.h"
#else
#include "pass_filter_linux.h"
#endif

extern "C" {

// A shared_ptr argument is passed by address, whether it is declared by value or by reference.
bool apply(Object*, Shared*) IN_PLACE_OF(APPLY);
bool run_pass(Object*, Shared*, Shared*) IN_PLACE_OF(RUN_PASS);
// Releases up to 2026.0 have a third argument.
bool run_pass_with_flag(Object*, Shared*, Shared*, bool) IN_PLACE_OF(RUN_PASS_WITH_FLAG);
void register_matcher(Object*, void*, void*, void*) IN_PLACE_OF(REGISTER_MATCHER);
bool match_value(void*, void*, void*) IN_PLACE_OF(MATCH_VALUE);
// A pass's type is passed by address, and begins with its name.
void disable_pass(void*, const char* const*) IN_PLACE_OF(DISABLE);
void enable_pass(void*, const char* const*) IN_PLACE_OF(ENABLE);

}  // extern "C"

namespace {

decltype(&apply) real_apply;
decltype(&run_pass) real_run_pass;
decltype(&run_pass_with_flag) real_run_pass_with_flag;
decltype(&register_matcher) real_register_matcher;
decltype(&match_value) real_match_value;
decltype(&disable_pass) real_disable;
decltype(&enable_pass) real_enable;

// Passes run before the filter is ever armed, as when a model is read.
bool attached() {
    static const bool has_names = attach([](auto hook) {
        hook(APPLY, real_apply, apply);
        hook(RUN_PASS, real_run_pass, run_pass);
        hook(RUN_PASS_WITH_FLAG, real_run_pass_with_flag, run_pass_with_flag);
        hook(REGISTER_MATCHER, real_register_matcher, register_matcher);
        hook(MATCH_VALUE, real_match_value, match_value);
        hook(DISABLE, real_disable, disable_pass);
        hook(ENABLE, real_enable, enable_pass);
    });
    return has_names && real_apply && (real_run_pass || real_run_pass_with_flag);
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

#include "pass_details.h"

// Logs each op's type, and then its address, those of its inputs, a colon and its name.
// Holds no node once it returns: a node that is kept alive still counts as a consumer of its inputs.
void record_ops(char kind) {
    if (!current_model || !can_walk_models()) return;
    for (const Shared& node : ordered_ops(current_model)) {
        const Object& object = *node;
        std::string links = address(&object);
        for (size_t at = 0; at < input_count(&object); ++at) links += ' ' + address(input_node(&object, at));
        record(kind, type_of(object), links + ':' + name_of_node(&object));
    }
}

template <typename Run>
bool filter_pass(const Shared& pass, const Shared& model, Run run) {
    if (!attached() || log_file < 0) return run();
    const std::string name = name_of_pass(pass.get());
    if (is_vetoed(name, "")) return false;
    const Object* const outer = current_model;
    const auto end = [&](bool changed, bool threw) {
        record(changed ? 'C' : 'E', name, details::end_pass(outer, threw));
        current_model = outer;
    };
    current_model = model.get();
    record('P', name, details::begin_pass());
    const bool changed = run_or_tidy(run, [&] { end(false, true); });
    end(changed, false);
    return changed;
}

}  // namespace

extern "C" {

bool apply(Object* matcher, Shared* node) {
    if (!attached() || log_file < 0) return real_apply(matcher, node);
    // Copied first, since a rewrite hands the name on to the new node.
    const std::string root = name_of_node(node->get());
    bool is_watched = false;
    if (!skips.empty() || !watched.empty()) {
        const std::string pass = name_of_pass(matcher);
        if (is_vetoed(pass, root)) {
            drop_argument(node);
            return false;
        }
        is_watched = !watched.empty() && without_namespace(pass) == watched;
    }
    if (details::level) return details::apply(matcher, node, root, is_watched);
    if (is_watched) {
        record('W', watched, root);
        record_ops('B');
    }
    // A matcher that throws counts as having rewritten, since skipping it may be the cure.
    const auto record_rewrite = [&] { record('R', name_of_pass(matcher), root); };
    if (!run_or_tidy([&] { return real_apply(matcher, node); }, record_rewrite)) return false;
    if (is_watched) record_ops('A');
    record_rewrite();
    return true;
}

bool run_pass(Object* manager, Shared* pass, Shared* model) {
    return filter_pass(*pass, *model, [&] { return real_run_pass(manager, pass, model); });
}

bool run_pass_with_flag(Object* manager, Shared* pass, Shared* model, bool flag) {
    return filter_pass(*pass, *model, [&] { return real_run_pass_with_flag(manager, pass, model, flag); });
}

void register_matcher(Object* pass, void* matcher, void* callback, void* properties) {
    const bool is_logged = attached() && log_file >= 0 && details::level;
    real_register_matcher(pass, matcher, callback, properties);
    if (is_logged) record('M', name_of_pass(pass));
}

bool match_value(void* matcher, void* pattern, void* value) {
    details::Match* const match = attached() ? details::match : nullptr;
    if (!match) return real_match_value(matcher, pattern, value);
    const bool is_root = !match->steps++;
    const bool fits = real_match_value(matcher, pattern, value);
    if (is_root) {  // what follows is the callback, which may match other things
        match->is_whole = fits;
        details::match = nullptr;
    }
    return fits;
}

void disable_pass(void* config, const char* const* type) {
    if (attached() && log_file >= 0 && details::level) record('O', *type);
    real_disable(config, type);
}

void enable_pass(void* config, const char* const* type) {
    if (attached() && log_file >= 0 && details::level) record('I', *type);
    real_enable(config, type);
}

// Whether OpenVINO, which must be loaded by now, has all the functions that logging needs.
EXPORTED bool ovbisect_attach() { return attached(); }

// Start logging to `file`, with no skips; or stop, if it is -1. The ops around each rewrite by `watch` are logged.
EXPORTED void ovbisect_arm(int file, const char* watch) {
    log_file = file;
    watched = watch;
    skips.clear();
    details::level = 0;
}

EXPORTED void ovbisect_detail(int level) { details::level = level; }

EXPORTED void ovbisect_skip(const char* pass, const char* node) { skips.push_back({pass, node}); }

}  // extern "C"
