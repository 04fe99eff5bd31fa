// Exits with 0 if cuda/ggml_stream.h finds the stream beside this compiler's own std::string and beside Visual C++'s,
// and refuses any other.
#include <cstdio>
#include <string>

#include "cuda/ggml_stream.h"

using namespace strata::cuda;

namespace {

// As <xstring> lays it out for a short text. A debug build starts it with a pointer to its iterators.
struct VisualString {
    char text[16] = "CUDA3";
    size_t length = 5, capacity = 15;
    const char* c_str() const { return text; }
};

struct DebugString {
    void* iterators = nullptr;
    VisualString rest;
    const char* c_str() const { return rest.c_str(); }
};

template <class String>
bool finds_stream(String name) {
    struct {
        int device;
        String name;
        void* copy_event;
        void* streams[kMostDevices][kStreamsPerDevice];
    } context{3, name, nullptr, {}};
    int stream;
    context.streams[3][0] = &stream;
    try {
        if (ggml_stream(&context, context.name.c_str()) == &stream) return true;
        throw std::logic_error("it returned something else");
    } catch (const std::runtime_error& refusal) {
        std::puts(refusal.what());
        return false;
    }
}

}  // namespace

int main() {
    const bool finds = finds_stream(std::string("CUDA3")) && finds_stream(VisualString{});
    const bool guesses = finds_stream(DebugString{}) || finds_stream(VisualString{"CUDA3", 9}) ||
                         finds_stream(std::string("a name too long to be kept inside the string"));
    return finds && !guesses ? 0 : 1;
}
