// With a stub GPU that, like a real one, asks for big batches.
#include "ggml/claims.h"

#include "ggml/state.h"
#include "tests/support.h"

namespace strata::tests {

void test_claims() {
    using namespace ggml;
    Buffer buffer{{}, host().cpu_buffer_type()};
    Tensor weights{}, inputs{}, ids{}, product{}, activation{}, sum{};
    weights.type = Type::Q4_K;
    weights.buffer = &buffer;
    weights.nb[0] = host().type_traits(weights.type)->type_size;
    inputs.nb[0] = ids.nb[0] = sizeof(float);
    product.src[2] = &ids;
    product.op = Op::MulMatId;
    activation.op = Op::Glu;
    sum.op = Op::Add;
    product.src[0] = &weights;
    product.src[1] = sum.src[1] = &inputs;
    activation.src[0] = sum.src[0] = &product;
    product.ne[2] = 512;
    check(claims_operation(&product) && claims_operation(&activation) && claims_operation(&sum),
          "all is claimed with no GPU");

    static Device gpu{};
    gpu.get_type = [](Device*) { return DeviceType::Gpu; };
    gpu.supports_op = [](Device*, const Tensor*) { return true; };
    gpu.offload_op = [](Device*, const Tensor* node) { return node->ne[2] >= 32; };
    reinterpret_cast<void (*)(Device*)>(find_symbol("ggml_backend_device_register"))(&gpu);
    check(!claims_operation(&product) && !claims_operation(&activation), "a big batch is left for the GPU");
    Device* weights_device = backend_registry()->get_device(backend_registry(), 1);
    check(weights_device->supports_op(weights_device, &product), "the loader's probe of 512 tokens is still accepted");
    weights.data = &buffer;
    check(!weights_device->supports_op(weights_device, &product), "the weights' device computes nothing");
    product.ne[2] = 4;
    check(claims_operation(&product) && claims_operation(&activation), "a small batch stays with Strata");
    check(!claims_operation(&sum), "beside a GPU, only expert blocks are claimed");
}

}  // namespace strata::tests
