// Where the test device's functions go in the tables that ggml/abi.h leaves unnamed.
#pragma once

namespace strata::tests {

constexpr int kUploadEntry = 0, kDownloadEntry = 1, kSynchronizeEntry = 5;  // of Backend::transfers_and_plans
constexpr int kRecordEntry = 0, kWaitEntry = 1;                             // of Backend::events_and_optimizer
constexpr int kNewEventEntry = 0, kFreeEventEntry = 1, kAwaitEntry = 2;     // of Device::events
constexpr int kFreeEntry = 0;                                               // of Buffer::functions

}  // namespace strata::tests
