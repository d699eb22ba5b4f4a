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
    Weak node;  // so that no other node gets its address
    std::string type, name;
    std::vector<const Object*> inputs, readers;  // only in a large model
};
struct Seen {
    std::unordered_map<const Object*, Known> nodes;
    std::vector<const Object*> order;
    bool is_linked = false;
};
thread_local std::map<const Object*, Seen> models;

// Sorting the whole model after each rewrite takes time in the square of its size. So in a large one only the
// nodes near the match are compared then. A change further away is logged when its pass ends.
constexpr size_t LARGE = 300, NEAR = 200;

bool is_large(const Seen& seen) { return seen.nodes.size() > LARGE; }

std::vector<const Object*> inputs_of(const Object* node) {
    std::vector<const Object*> found(input_count(node));
    for (size_t at = 0; at < found.size(); ++at) found[at] = input_node(node, at);
    return found;
}

// `ops` are in topological order.
void link(Seen& seen, const std::vector<Shared>& ops) {
    for (const Shared& node : ops) {
        Known& known = seen.nodes[node.get()];
        known.readers.clear();
        known.inputs = inputs_of(node.get());
        for (const Object* input : known.inputs) seen.nodes[input].readers.push_back(node.get());
    }
}

std::vector<const Object*> nearest(const Seen& seen, const Object* root) {
    std::vector<const Object*> found{root};
    std::unordered_set<const Object*> met{root};
    for (size_t at = 0; at < found.size() && found.size() < NEAR; ++at) {
        const Known& known = seen.nodes.at(found[at]);
        for (const auto* neighbours : {&known.readers, &known.inputs}) {
            for (const Object* each : *neighbours) {
                if ((at == 0 || found.size() < NEAR) && met.insert(each).second) found.push_back(each);
            }
        }
    }
    return found;
}

// Links a node to its present inputs, and those that are new to theirs. Returns the new ones.
std::vector<const Object*> link_anew(Seen& seen, const Object* changed) {
    std::vector<const Object*> pending{changed};
    for (size_t next = 0; next < pending.size(); ++next) {
        const Object* node = pending[next];
        const auto& inputs = seen.nodes[node].inputs = inputs_of(node);
        for (size_t at = 0; at < inputs.size(); ++at) {
            if (!seen.nodes.count(inputs[at])) {
                seen.nodes[inputs[at]] = {shared_input_node(node, at), type_of(*inputs[at]), name_of_node(inputs[at])};
                pending.push_back(inputs[at]);
            }
            seen.nodes[inputs[at]].readers.push_back(node);
        }
    }
    return {pending.begin() + 1, pending.end()};
}

// A node is gone once nothing reads it.
void find_changes_near(Seen& seen, const Object* root) {
    const std::vector<const Object*> near = nearest(seen, root);
    std::vector<std::pair<const Object*, const Object*>> cut;  // a reader, and what it read
    std::unordered_set<const Object*> made;
    for (const Object* each : near) {
        const Shared node = seen.nodes[each].node.lock();
        if (!node || inputs_of(each) == seen.nodes[each].inputs) continue;
        for (const Object* input : seen.nodes[each].inputs) cut.emplace_back(each, input);
        for (const Object* fresh : link_anew(seen, each)) made.insert(fresh);
    }
    if (cut.empty()) return;
    while (!cut.empty()) {
        const auto [reader, input] = cut.back();
        cut.pop_back();
        Known& known = seen.nodes[input];
        known.readers.erase(std::find(known.readers.begin(), known.readers.end(), reader));
        const std::string op = without_namespace(known.type);
        // A new Parameter is that of a body, into which its reader was moved.
        const bool is_an_end = op == "Assign" || op == "Result" || (op == "Parameter" && !made.count(input));
        if (!known.readers.empty() || is_an_end) continue;
        if (!made.erase(input)) record('X', known.type, known.name);
        for (const Object* further : known.inputs) cut.emplace_back(input, further);
        seen.nodes.erase(input);
    }
    for (const Object* each : made) record('N', seen.nodes[each].type, seen.nodes[each].name);
    for (const Object* each : near) {
        const auto known = seen.nodes.find(each);
        if (known != seen.nodes.end() && !known->second.node.expired()) known->second.name = name_of_node(each);
    }
    seen.order.clear();
}

void find_changes(Seen& seen, const std::vector<Shared>& ops, bool is_logged) {
    auto& before = seen.nodes;
    std::unordered_map<const Object*, Known> after;
    after.reserve(before.size());
    seen.order.clear();
    for (const Shared& node : ops) {
        seen.order.push_back(node.get());
        if (auto kept = before.extract(node.get())) {
            Known& known = after.insert(std::move(kept)).position->second;
            known.name = name_of_node(node.get());
        } else {
            const Known& made = after[node.get()] = {node, type_of(*node), name_of_node(node.get())};
            if (is_logged) record('N', made.type, made.name);
        }
    }
    if (is_logged) {
        for (const auto& gone : before) record('X', gone.second.type, gone.second.name);
    }
    before.swap(after);
    seen.is_linked = is_large(seen);
    if (seen.is_linked) link(seen, ops);
}

// Most rewrites only mark a node, and leave the order as it was. A pass's start reads the names anew.
void compare_nodes(bool is_logged, const Object* matched = nullptr) {
    if (level < nodes || !current_model || !can_walk_models()) return;
    const long long began = now();
    Seen& seen = models[current_model];
    if (seen.is_linked && seen.nodes.count(matched)) {
        find_changes_near(seen, matched);
    } else {
        const std::vector<Shared> ops = ordered_ops(current_model);
        const auto is_same = [](const Shared& node, const Object* known) { return node.get() == known; };
        if (!is_logged || !std::equal(ops.begin(), ops.end(), seen.order.begin(), seen.order.end(), is_same)) {
            find_changes(seen, ops, is_logged);
        }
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

std::string end_pass(const Object* outer_model, bool threw) {
    if (!level || running.empty()) return "";
    const long long ended = now();
    for (const auto& [name, tries] : running.back()) {
        record('T', name, std::to_string(tries.count) + ' ' + std::to_string(tries.nanoseconds));
    }
    running.pop_back();
    // A model that a pass left by throwing may not be whole.
    if (!threw) compare_nodes(true);
    if (outer_model != current_model) models.erase(current_model);
    return std::to_string(ended);
}

struct Match {
    int steps = 0;  // how many parts of the pattern were tried
    bool is_whole = false;
};
thread_local Match* match = nullptr;

bool apply(Object* matcher, Shared* node, const std::string& root, bool is_watched) {
    const std::string name = name_of_pass(matcher);
    const long long began = now();
    const Object* const matched = node->get();
    Match reached;
    match = is_watched ? &reached : nullptr;
    const auto after_a_throw = [&] {
        match = nullptr;
        record('R', name, root);
    };
    const bool rewrote = run_or_tidy([&] { return real_apply(matcher, node); }, after_a_throw);
    match = nullptr;
    if (!running.empty()) {
        Tries& tries = running.back()[name];
        tries.count += 1;
        tries.nanoseconds += now() - began;
    }
    if (rewrote) {
        compare_nodes(true, matched);
        record('R', name, root);
    } else if (is_watched) {
        record('D', reached.is_whole ? "whole" : std::to_string(reached.steps), root);
    }
    return rewrote;
}

}  // namespace details
