// What the host has set up for the backend. ggml's callbacks carry no user data, and its registry is one per process.
#pragma once

#include "ggml/abi.h"
#include "tiers/tiered_job.h"

namespace strata::ggml {

struct State {
    ThreadPool* thread_pool = nullptr;
    bool takes_attention = false;
    tiers::Catalog catalog;
    tiers::Tiers tiers;
};

// Changed only while no graph runs. Never destroyed, since its threads may outlive the exit handlers.
inline State& state() {
    static State* const made = new State;
    return *made;
}

// Null if the library can't work with the ggml in this process.
Registry* backend_registry();

}  // namespace strata::ggml
