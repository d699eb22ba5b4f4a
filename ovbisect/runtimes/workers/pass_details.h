// What `ovbisect passes` needs beyond a hunt: times, and the nodes that each rewrite removed and made.
// A part of pass_filter.cpp.
//
// Further kinds of records: T, a matcher's tries and nanoseconds within the pass that then ends; D, how far the
// watched matcher got on a node that it declined; X and N, a node that is gone or new, by type and name, before the
// record of whatever did that; M, a matcher was constructed; O and I, a pass was switched off or on.

namespace details {

enum { times = 1, nodes = 2 };
int level = 0;

// The time that goes into finding the changed nodes is no part of any pass.
thread_local long long overhead = 0;

long long now() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count() - overhead;
}

struct Known {
    std::weak_ptr<Object> node;  // so that no other node gets its address
    std::string type, name;
};
struct Seen {
    std::unordered_map<const Object*, Known> nodes;
    std::vector<const Object*> order;
};
thread_local std::map<const Object*, Seen> models;

void find_changes(Seen& seen, const std::vector<Shared>& ops, bool is_logged) {
    auto& before = seen.nodes;
    std::unordered_map<const Object*, Known> after;
    after.reserve(before.size());
    seen.order.clear();
    for (const Shared& node : ops) {
        seen.order.push_back(node.get());
        if (auto kept = before.extract(node.get())) {
            Known& known = after.insert(std::move(kept)).position->second;
            known.name = name_of_node(node.get()).text;
        } else {
            const Known& made = after[node.get()] = {node, type_of(*node), name_of_node(node.get()).text};
            if (is_logged) record('N', made.type, made.name);
        }
    }
    if (is_logged) {
        for (const auto& gone : before) record('X', gone.second.type, gone.second.name);
    }
    before.swap(after);
}

// Most rewrites only mark a node, and leave the order as it was. A pass's start reads the names anew.
void compare_nodes(bool is_logged) {
    if (level < nodes || !current_model || !ordered_ops) return;
    const long long began = now();
    Seen& seen = models[current_model];
    const std::vector<Shared> ops = ordered_ops(current_model);
    const auto is_same = [](const Shared& node, const Object* known) { return node.get() == known; };
    if (!is_logged || !std::equal(ops.begin(), ops.end(), seen.order.begin(), seen.order.end(), is_same)) {
        find_changes(seen, ops, is_logged);
    }
    overhead += now() - began;
}

struct Tries {
    long long count = 0, nanoseconds = 0;
};
thread_local std::vector<std::map<std::string, Tries>> running;

std::string begin_pass() {
    if (!level) return "";
    compare_nodes(false);
    running.emplace_back();
    return std::to_string(now());
}

std::string end_pass(const Object* outer_model) {
    if (!level || running.empty()) return "";
    const long long ended = now();
    for (const auto& [name, tries] : running.back()) {
        record('T', name, std::to_string(tries.count) + ' ' + std::to_string(tries.nanoseconds));
    }
    running.pop_back();
    // A model that a pass left by throwing may not be whole.
    if (!std::uncaught_exceptions()) compare_nodes(true);
    if (outer_model != current_model) models.erase(current_model);
    return std::to_string(ended);
}

struct Match {
    int steps = 0;  // how many parts of the pattern were tried
    bool is_whole = false;
};
thread_local Match* match = nullptr;

bool apply(Object* matcher, Shared* node, const std::string& root) {
    const std::string name = name_of_pass(matcher).text;
    if (is_vetoed(name, root)) return false;
    const bool is_watched = !watched.empty() && without_namespace(name) == watched;
    const long long began = now();
    Match reached;
    bool rewrote;
    try {
        match = is_watched ? &reached : nullptr;
        rewrote = real_apply(matcher, node);
        match = nullptr;
    } catch (...) {
        match = nullptr;
        record('R', name, root);
        throw;
    }
    if (!running.empty()) {
        Tries& tries = running.back()[name];
        tries.count += 1;
        tries.nanoseconds += now() - began;
    }
    if (rewrote) {
        compare_nodes(true);
        record('R', name, root);
    } else if (is_watched) {
        record('D', reached.is_whole ? "whole" : std::to_string(reached.steps), root);
    }
    return rewrote;
}

}  // namespace details
