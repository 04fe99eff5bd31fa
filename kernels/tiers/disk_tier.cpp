#include "tiers/disk_tier.h"

#include <stdexcept>
#include <utility>

#include "tiers/counters.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace strata::tiers {
namespace {

// A matrix is read with the whole pages around it.
size_t padded_bytes(const Stack& stack) {
    if (!stack.rows) return 0;
    return round_up(stack.bytes() + (stack.stride % kPage ? kPage : stack.offset % kPage), kPage);
}

}  // namespace

DiskTier::DiskTier(Catalog catalog, size_t budget, bool use_system_queue)
    : catalog_(std::move(catalog)), files_(catalog_, false), reader_(use_system_queue) {
    size_t total = 0, largest = 0;
    for (const auto& [number, files] : catalog_) {
        Layer layer{&files,
                    Ranking(files.experts),
                    {},
                    0,
                    nullptr,
                    {},
                    std::vector<int>(files.experts, -1),
                    std::vector<Place>(files.experts)};
        for (int role = 0; role < kRoles; ++role) {
            layer.offsets[role] = layer.slot_bytes;
            layer.slot_bytes += padded_bytes(files.stacks[role]);
        }
        total += layer.slot_bytes * files.experts;
        largest = std::max(largest, layer.slot_bytes * files.experts);
        layers_.emplace(number, std::move(layer));
    }
    if (budget < largest) throw std::runtime_error("the RAM budget is less than one layer's experts");

    // With this share of each layer in slots, the overflow area for the rest of the largest fills the budget.
    const double share = budget >= total ? 1 : double(budget - largest) / double(total - largest);
    size_t used = 0, overflow = 0;
    double owed = 0;  // what rounding has left over goes to the next layer
    for (auto& [number, layer] : layers_) {
        owed += share * layer.files->experts * layer.slot_bytes;
        const int slots = std::min(layer.files->experts, int(owed / layer.slot_bytes));
        owed -= double(slots) * layer.slot_bytes;
        layer.owners.assign(slots, -1);
        used += slots * layer.slot_bytes;
        overflow = std::max(overflow, (layer.files->experts - slots) * layer.slot_bytes);
    }
    memory_.reset(new uint8_t[used + overflow + kPage]);
    uint8_t* next = memory_.get() + (kPage - uintptr_t(memory_.get()) % kPage);
#ifdef MADV_HUGEPAGE
    madvise(next, used + overflow, MADV_HUGEPAGE);
#endif
    for (auto& [number, layer] : layers_) {
        layer.memory = next;
        next += layer.owners.size() * layer.slot_bytes;
    }
    overflow_ = next;
    std::fill_n(overflow_, overflow, 0);  // or the first prompt would wait for its pages
}

// An empty slot, or else that of the lowest-ranked expert which is not in use. False if all are.
bool DiskTier::give_slot(Layer& layer, int expert, const std::vector<int>& in_use) {
    int best = -1;
    for (int slot = 0; slot < int(layer.owners.size()); ++slot) {
        const int owner = layer.owners[slot];
        if (owner < 0) {
            best = slot;
            break;
        }
        if (!in_use[owner] && (best < 0 || layer.ranking.score(owner) < layer.ranking.score(layer.owners[best])))
            best = slot;
    }
    if (best < 0) return false;
    if (const int owner = std::exchange(layer.owners[best], expert); owner >= 0) {
        wait_for(layer.places[owner]);  // a wrong guess may still be on its way
        layer.slots[owner] = -1;
        layer.places[owner].guessed = false;
    }
    layer.slots[expert] = best;
    layer.places[expert].memory = layer.memory + best * layer.slot_bytes;
    return true;
}

void DiskTier::wait_for(const Place& place) {
    for (const Read& read : place.reads) reader_.wait(read);
}

// A batch that has not used all its matrices may still have some on their way to the overflow area.
void DiskTier::end_batch() {
    for (size_t expert = 0; current_ && expert < current_routes_.size(); ++expert) {
        if (current_routes_[expert]) wait_for(current_->places[expert]);
    }
    current_ = nullptr;
}

void DiskTier::warm(int number, const std::vector<float>& profile) {
    Layer& layer = layers_.at(number);
    std::vector<int> experts = layer.ranking.seed(profile);
    const size_t wanted = std::count_if(profile.begin(), profile.end(), [](float count) { return count >= 0; });
    experts.resize(std::min(wanted, layer.owners.size()));
    std::sort(experts.begin(), experts.end());  // as they lie in the file
    const std::vector<int> all(profile.size(), 1);
    for (const int expert : experts) give_slot(layer, expert, all);
    start_reads(layer, experts);
    for (const int expert : experts) wait_for(layer.places[expert]);
}

void DiskTier::begin(int number, const std::vector<int>& routes, int tokens, int slots, int roles) {
    Layer& layer = layers_.at(number);
    if (current_ == &layer && !(roles_served_ & roles) && routes == current_routes_) {
        roles_served_ |= roles;
        return;
    }
    end_batch();
    current_ = &layer;
    current_routes_ = routes;
    roles_served_ = roles;
    layer.ranking.age(tokens);
    std::vector<int> unread;
    int misses = 0, wrong_guesses = 0;
    for (int expert = 0; expert < layer.files->experts; ++expert) {
        Place& place = layer.places[expert];
        const bool guessed = std::exchange(place.guessed, false);
        wrong_guesses += guessed && !routes[expert];
        if (!routes[expert]) continue;
        layer.ranking.use(expert, float(routes[expert]), tokens);
        place.hit = layer.slots[expert] >= 0 && !guessed;
        if (place.hit) continue;
        ++misses;
        count(kDiskRoutes, routes[expert]);
        if (!guessed) unread.push_back(expert);
    }
    uint8_t* overflow = overflow_;
    for (const int expert : unread) {
        if (!give_slot(layer, expert, routes))
            layer.places[expert].memory = std::exchange(overflow, overflow + layer.slot_bytes);
    }
    start_reads(layer, unread);
    count(kDiskMisses, misses);
    count(kForeseenMisses, misses - unread.size());
    if (tokens <= kMostDividedTokens) forecast_depth_.note_batch(misses, wrong_guesses, slots);
}

void DiskTier::read_ahead(int number, const std::vector<int>& guesses) {
    Layer& layer = layers_.at(number);
    std::vector<int> experts;
    for (int expert = 0; expert < layer.files->experts; ++expert) {
        if (guesses[expert] != kRead || layer.slots[expert] >= 0 || !give_slot(layer, expert, guesses)) continue;
        layer.places[expert].guessed = true;
        experts.push_back(expert);
    }
    if (experts.empty()) return;
    for (const Place& place : current_->places) wait_for(place);  // they would otherwise share the disk's time
    start_reads(layer, experts);
}

void DiskTier::start_reads(Layer& layer, const std::vector<int>& experts) {
    std::vector<Read*> reads;
    const auto add = [&](int expert, int role) {
        const Stack& stack = layer.files->stacks[role];
        if (!stack.rows) return;
        Read& read = *reads.emplace_back(&layer.places[expert].reads[role]);
        read.file = &files_.of(stack);
        read.destination = layer.places[expert].memory + layer.offsets[role];
        read.offset = stack.start(expert) / kPage * kPage;
        read.least = stack.start(expert) % kPage + stack.bytes();
        read.size = round_up(read.least, kPage);
        count(kDiskBytes, read.size);
    };
    // In the order of use: every gate and up is needed before any down.
    for (const int expert : experts) add(expert, kGate), add(expert, kUp);
    for (const int expert : experts) add(expert, kDown);
    reader_.start(reads);
}

std::string DiskTier::take_error() {
    const std::string error = reader_.take_error();
    if (error.empty()) return error;
    end_batch();
    for (auto& [number, layer] : layers_) {
        for (Place& place : layer.places) wait_for(place), place.guessed = false;
        std::fill(layer.owners.begin(), layer.owners.end(), -1);
        std::fill(layer.slots.begin(), layer.slots.end(), -1);
    }
    reader_.take_error();  // of guesses that were still on their way
    return error;
}

const uint8_t* DiskTier::matrix(int expert, int role) const {
    return current_->places[expert].memory + current_->offsets[role] +
           current_->files->stacks[role].start(expert) % kPage;
}

void DiskTier::wait(int expert, int role) { reader_.wait(current_->places[expert].reads[role]); }

}  // namespace strata::tiers
