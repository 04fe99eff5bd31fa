#include "gpu/host_experts.h"

#include "ggml/state.h"

namespace strata::gpu {
namespace {

constexpr size_t kLargestPin = size_t(1) << 30;

}  // namespace

tiers::DiskTier* HostExperts::tier_of(const Layer& layer) {
    tiers::DiskTier* tier = ggml::state().tiers.disk.get();
    return tier && tier->holds(layer.number) ? tier : nullptr;
}

// Pieces end where slots do, since one copy can't span two. After a refusal, it asks for half as much.
size_t HostExperts::pin_tier(Driver& driver, size_t most_bytes) {
    const std::vector<uint8_t*> bounds = ggml::state().tiers.disk->slot_bounds();
    driver_ = &driver;
    auto first = bounds.begin();
    for (size_t piece = kLargestPin;;) {
        const size_t pinned = *first - bounds.front(),
                     left = std::min<size_t>(most_bytes - pinned, bounds.back() - *first);
        const auto end = std::upper_bound(first, bounds.end(), *first + std::min(piece, left)) - 1;
        if (end == first) return piece == kLargestPin ? 0 : left;
        const Span span{*first, size_t(*end - *first)};
        if (const uint8_t* address = driver.pin(span.start, span.size)) {
            pins_.push_back({span, address});
            first = end;
        } else {
            piece = span.size / 2;
        }
    }
}

void HostExperts::unpin_tier() {
    for (const Pin& pin : pins_) driver_->unpin(pin.span.start);
    pins_.clear();
}

bool HostExperts::can_hold_during(const Layer& layer, int experts) {
    const tiers::DiskTier* tier = tier_of(layer);
    return !tier || tier->has_room_for(layer.number, experts);
}

const uint8_t* HostExperts::on_bus(const uint8_t* memory) const {
    for (const Pin& pin : pins_) {
        if (pin.span.start <= memory && memory < pin.span.end()) return pin.on_bus + (memory - pin.span.start);
    }
    return nullptr;
}

Whereabouts HostExperts::whereabouts(const Layer& layer, int expert) const {
    tiers::DiskTier* tier = tier_of(layer);
    if (tier && !tier->has_in_slot(layer.number, expert)) return Whereabouts::OnDisk;
    const bool is_pinned =
        tier ? on_bus(tier->lend(layer.number, expert).matrices[tiers::kDown]) != nullptr : layer.is_pinned();
    return is_pinned ? Whereabouts::Pinned : Whereabouts::Unpinned;
}

Transfer HostExperts::transfer(const Layer& layer, Move move) const {
    tiers::DiskTier* tier = tier_of(layer);
    const bool is_lent = tier && tier->has_in_slot(layer.number, move.expert);
    const tiers::Loan loan = is_lent ? tier->lend(layer.number, move.expert) : tiers::Loan{};
    Transfer transfer{move, {}, loan.hold};
    for (size_t index = 0; index < layer.stacks.size(); ++index) {
        const Stack& stack = layer.stacks[index];
        const auto add_lent = [&](int role, size_t offset, size_t bytes) {
            transfer.parts.push_back({index, offset, bytes, loan.matrices[role], on_bus(loan.matrices[role])});
        };
        if (is_lent && stack.name_says.merged) {
            add_lent(tiers::kGate, 0, stack.matrix_bytes / 2);
            add_lent(tiers::kUp, stack.matrix_bytes / 2, stack.matrix_bytes / 2);
        } else if (is_lent) {
            add_lent(stack.name_says.role, 0, stack.matrix_bytes);
        } else {
            const uint8_t* memory = stack.memory ? stack.memory + move.expert * stack.matrix_bytes : nullptr;
            transfer.parts.push_back({index, 0, stack.matrix_bytes, memory, stack.is_pinned ? memory : nullptr});
        }
    }
    return transfer;
}

std::vector<Transfer> HostExperts::transfers(const Layer& layer, const std::vector<Move>& moves) const {
    std::vector<Transfer> all;
    for (const Move move : moves) all.push_back(transfer(layer, move));
    return all;
}

}  // namespace strata::gpu
