// Two accelerators in host memory. As for CUDA, torch runs their backward passes on threads of their own, and they
// refuse to mix with tensors of another device. The arithmetic is the CPU's.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstring>

namespace {
using namespace at;
using std::optional;

constexpr auto kType = DeviceType::PrivateUse1;
constexpr DispatchKeySet kKeys(DispatchKey::PrivateUse1);
thread_local DeviceIndex current = 0;

struct HostMemory : Allocator {
  DataPtr allocate(size_t bytes) override {
    void* memory = calloc(bytes + 1, 1);
    return {memory, memory, &free, Device(kType, current)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} memory;

// Its work is done when a call returns, so streams and events have nothing to do.
struct Guard : c10::impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return 2; }
  Device getDevice() const override { return {kType, current}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override { current = std::max<int>(device.index(), 0); }
  Device exchangeDevice(Device device) const override {
    Device old = getDevice();
    setDevice(device);
    return old;
  }
  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return getStream(stream.device()); }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

struct Hooks : PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
};
const bool has_hooks = (RegisterPrivateUse1HooksInterface(new Hooks), true);

Tensor make(IntArrayRef shape, optional<ScalarType> dtype, optional<Layout>, optional<Device> device,
            optional<bool>, optional<MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(shape, &memory, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor make_strided(IntArrayRef shape, IntArrayRef strides, optional<ScalarType> dtype, optional<Layout>,
                    optional<Device> device, optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(shape, strides, &memory, kKeys, c10::dtype_or_default(dtype));
}

Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(kCPU));
}

Tensor copy(const Tensor& from, const Tensor& to, bool) {
  c10::impl::ExcludeDispatchKeyGuard unseen(DispatchKey::Python);
  if (to.numel()) on_host(to).copy_(on_host(from));
  return to;
}

const Tensor& resize(const Tensor& tensor, IntArrayRef shape, optional<MemoryFormat>) {
  if (tensor.sizes() == shape) return tensor;
  c10::DeviceGuard guard(tensor.device());
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  size_t bytes = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
  if (bytes > tensor.storage().nbytes()) {
    tensor.storage().set_data_ptr_noswap(memory.allocate(bytes));
    tensor.storage().set_nbytes(bytes);
  }
  return tensor;
}

Tensor resize_and_copy(const Tensor& from, const Tensor& to) { return copy(from, resize(to, from.sizes(), {}), false); }

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  optional<Device> seen;
  for (const auto& argument : torch::jit::last(stack, op.schema().arguments().size())) {
    if (!argument.isTensor() || !argument.toTensor().defined()) continue;
    const Tensor& tensor = argument.toTensor();
    if (tensor.is_cpu() && tensor.dim() == 0) continue;
    TORCH_CHECK(!seen || seen == tensor.device(), op.schema().name(), " got ", *seen, " and ", tensor.device());
    seen = tensor.device();
  }
  native::cpu_fallback(op, stack);
}
}  // namespace

REGISTER_ALLOCATOR(kType, &memory);
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", make);
  library.impl("empty_strided", make_strided);
  library.impl("_copy_from", copy);
  library.impl("_copy_from_and_resize", resize_and_copy);
  library.impl("resize_", resize);
  library.impl("as_strided", native::as_strided_tensorimpl);
  library.impl("view", native::view);
  library.impl("_reshape_alias", native::_reshape_alias);
  library.impl("is_set_to", native::is_set_to);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

// torch's autocast rules are for its own devices; here only the test's own casts apply.
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) { library.fallback(torch::CppFunction::makeFallthrough()); }
