#include "tiers/disk_tier.h"

#include <cfloat>
#include <stdexcept>
#include <utility>

#include "tiers/counters.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace strata::tiers {
namespace {

constexpr float kMostStalled = 0.4f;  // past this share of a batch's time, the disk sets the pace

// A matrix is read with the whole pages around it.
size_t padded_bytes(const Stack& stack) {
    if (!stack.rows) return 0;
    return round_up(stack.bytes() + (stack.stride % kPage ? kPage : stack.offset % kPage), kPage);
}

}  // namespace

DiskTier::Layer::Layer(const LayerFiles& files) : files(&files), ranking(files.experts), places(files.experts) {
    for (int role = 0; role < kRoles; ++role) {
        offsets[role] = slot_bytes;
        slot_bytes += padded_bytes(files.stacks[role]);
    }
}

DiskTier::DiskTier(Catalog catalog, size_t budget, bool use_system_queue)
    : catalog_(std::move(catalog)), files_(catalog_, false), reader_(use_system_queue) {
    size_t total = 0;
    for (const auto& [number, files] : catalog_) {
        const size_t bytes = layers_.emplace(number, files).first->second.slot_bytes * files.experts;
        if (bytes > budget) throw std::runtime_error("the RAM budget is less than one layer's experts");
        total += bytes;
    }
    const size_t size = std::min(budget, total);
    lay_out_slots(size);
    allocation_.reset(new uint8_t[size + kPage]);
    memory_ = allocation_.get() + (kPage - uintptr_t(allocation_.get()) % kPage);
#ifdef MADV_HUGEPAGE
    madvise(memory_, size, MADV_HUGEPAGE);
#endif
}

// The next slot always goes to the layer that has the smallest share of its experts in slots.
void DiskTier::lay_out_slots(size_t budget) {
    const auto share = [](const Layer& layer) { return double(layer.slots.size()) / layer.files->experts; };
    const auto poorer = [&](const auto& one, const auto& other) { return share(one.second) < share(other.second); };
    for (size_t used = 0; used < budget;) {
        Layer& layer = std::min_element(layers_.begin(), layers_.end(), poorer)->second;
        if (used + layer.slot_bytes <= budget) layer.slots.push_back({used});
        used += layer.slot_bytes;
    }
}

int DiskTier::layer_after(int layer) const {
    const auto next = layers_.upper_bound(layer);
    return next == layers_.end() ? kNone : next->first;
}

void DiskTier::wait_for(const Place& place) {
    for (const Read& read : place.reads) reader_.wait(read);
}

void DiskTier::evict(Layer& layer, Slot& slot) {
    if (slot.owner == kNone) return;
    Place& place = layer.places[std::exchange(slot.owner, kNone)];
    wait_for(place);  // a wrong guess may still be on its way
    while (place.loans) std::this_thread::yield();
    place.slot = kNone;
    place.guessed = false;
}

// What it would cost to take a slot. One that is still being read into would have to be waited for.
float DiskTier::worth(const Layer& layer, const Slot& slot, const std::vector<int>& in_use) {
    if (slot.owner == kNone) return -1;
    if (in_use[slot.owner] || layer.places[slot.owner].loans) return INFINITY;
    return layer.places[slot.owner].has_arrived() ? layer.ranking.score(slot.owner) : FLT_MAX;
}

// An empty slot, or else that of the lowest-ranked expert which is not in use. False if all are. The last slots are
// filled first, since an overflow is least likely to reach them.
bool DiskTier::give_slot(Layer& layer, int expert, const std::vector<int>& in_use) {
    int best = kNone;
    float lowest = INFINITY;
    for (int slot = int(layer.slots.size()) - 1; slot >= 0 && layer.slots[slot].offset >= overflow_bytes_; --slot) {
        const float score = worth(layer, layer.slots[slot], in_use);
        if (score < lowest) best = slot, lowest = score;
    }
    if (best == kNone) return false;
    evict(layer, layer.slots[best]);
    layer.slots[best].owner = expert;
    layer.places[expert].slot = best;
    layer.places[expert].offset = layer.slots[best].offset;
    return true;
}

// Makes room for the `experts` of a batch that the layer's slots can't take. That may cost it some of those slots.
void DiskTier::reserve_overflow(const Layer& layer, int experts) {
    overflow_bytes_ = 0;
    for (size_t lost = 0; experts + lost > layer.slots.size(); ++lost) {
        overflow_bytes_ = (experts + lost - layer.slots.size()) * layer.slot_bytes;
        if (lost == layer.slots.size() || layer.slots[lost].offset >= overflow_bytes_) break;
    }
    if (!overflow_bytes_) return;
    for (auto& [number, other] : layers_) {
        for (Slot& slot : other.slots) {
            if (slot.offset >= overflow_bytes_) break;
            evict(other, slot);
        }
    }
}

// A batch that has not used all its matrices may still have some on their way to the overflow.
void DiskTier::end_batch() {
    fetch();
    for (size_t expert = 0; current_ && expert < current_routes_.size(); ++expert) {
        if (current_routes_[expert]) wait_for(current_->places[expert]);
    }
    current_ = nullptr;
}

void DiskTier::warm(int number, const std::vector<float>& profile) {
    end_batch();
    overflow_bytes_ = 0;
    Layer& layer = layers_.at(number);
    const std::vector<int> all(profile.size(), 1);
    std::vector<int> experts;
    for (const int expert : layer.ranking.seed(profile)) {
        if (profile[expert] < 0 || layer.places[expert].slot != kNone) continue;
        if (!give_slot(layer, expert, all)) break;
        experts.push_back(expert);
    }
    std::sort(experts.begin(), experts.end());  // as they lie in the file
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
    int places_needed = 0;
    for (int expert = 0; expert < layer.files->experts; ++expert) {
        places_needed += routes[expert] || layer.places[expert].loans;
    }
    reserve_overflow(layer, places_needed);
    reader_.poll();
    layer.ranking.age(tokens);
    int right_guesses = 0, wrong_guesses = 0;
    const bool disk_is_behind = stalls_.take_share() > kMostStalled;
    for (int expert = 0; expert < layer.files->experts; ++expert) {
        Place& place = layer.places[expert];
        const bool guessed = std::exchange(place.guessed, false);
        if (guessed) ++(routes[expert] ? right_guesses : wrong_guesses);
        if (!routes[expert]) continue;
        layer.ranking.use(expert, float(routes[expert]), tokens);
        place.at_hand = place.slot != kNone && place.has_arrived();
        if (place.slot == kNone) unread_.push_back(expert);
        if (place.slot == kNone || guessed) count(kDiskRoutes, routes[expert]);
    }
    size_t overflow = 0;
    for (const int expert : unread_) {
        if (give_slot(layer, expert, routes)) continue;
        layer.places[expert].offset = std::exchange(overflow, overflow + layer.slot_bytes);
    }
    const int misses = int(unread_.size()) + right_guesses;
    count(kDiskMisses, misses);
    count(kForeseenMisses, right_guesses);
    if (tokens <= kMostDividedTokens) forecast_depth_.note_batch(misses, wrong_guesses, disk_is_behind, slots);
}

void DiskTier::fetch() {
    if (!unread_.empty()) start_reads(*current_, std::exchange(unread_, {}));
}

void DiskTier::read_ahead(int number, const std::vector<int>& guesses) {
    Layer& layer = layers_.at(number);
    std::vector<int> experts;
    for (int expert = 0; expert < layer.files->experts; ++expert) {
        if (guesses[expert] != kRead || layer.places[expert].slot != kNone) continue;
        if (!give_slot(layer, expert, guesses)) break;
        layer.places[expert].guessed = true;
        experts.push_back(expert);
    }
    start_reads(layer, experts);
}

void DiskTier::start_reads(Layer& layer, const std::vector<int>& experts) {
    std::vector<Read*> reads;
    const auto add = [&](int expert, int role) {
        const Stack& stack = layer.files->stacks[role];
        if (!stack.rows) return;
        Read& read = *reads.emplace_back(&layer.places[expert].reads[role]);
        read.file = &files_.of(stack);
        read.destination = memory_ + layer.places[expert].offset + layer.offsets[role];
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
        for (Slot& slot : layer.slots) evict(layer, slot);
    }
    reader_.take_error();  // of guesses that were still on their way
    return error;
}

std::vector<uint8_t*> DiskTier::slot_bounds() const {
    std::vector<uint8_t*> bounds{memory_};
    for (const auto& [number, layer] : layers_) {
        for (const Slot& slot : layer.slots) bounds.push_back(memory_ + slot.offset + layer.slot_bytes);
    }
    std::sort(bounds.begin(), bounds.end());
    return bounds;
}

// After a failed read, any slot may hold zeros.
bool DiskTier::has_in_slot(int layer, int expert) {
    const Place& place = layers_.at(layer).places[expert];
    return place.slot != kNone && place.has_arrived() && !reader_.has_failed();
}

bool DiskTier::has_room_for(int number, int experts) const {
    const Layer& layer = layers_.at(number);
    const auto is_lent = [](const Place& place) { return place.loans > 0; };
    const auto needed = experts + std::count_if(layer.places.begin(), layer.places.end(), is_lent);
    return std::min<size_t>(needed, layer.places.size()) <= layer.slots.size();
}

Loan DiskTier::lend(int number, int expert) {
    Layer& layer = layers_.at(number);
    std::atomic<int>& loans = layer.places[expert].loans;
    ++loans;
    Loan loan{{}, std::shared_ptr<void>(&loans, [](std::atomic<int>* count) { --*count; })};
    for (int role = 0; role < kRoles; ++role) loan.matrices[role] = matrix_in(layer, expert, role);
    return loan;
}

const uint8_t* DiskTier::matrix_in(const Layer& layer, int expert, int role) const {
    return memory_ + layer.places[expert].offset + layer.offsets[role] +
           layer.files->stacks[role].start(expert) % kPage;
}

const uint8_t* DiskTier::matrix(int expert, int role) const { return matrix_in(*current_, expert, role); }

void DiskTier::wait(int expert, int role) {
    const Read& read = current_->places[expert].reads[role];
    if (!read.is_done()) stalls_.time([&] { reader_.wait(read); });
}

}  // namespace strata::tiers
