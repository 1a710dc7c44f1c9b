// Gives ops to PyTorch's dispatcher in a C++ program, so that AOTInductor's packages can call them
// with no Python. It needs libtorch 2.10 or later. docs/serving.md has a whole program.
//
//     ext_library_load("libmy_ops.so");
//     ext::register_with_libtorch();
//     torch::inductor::AOTIModelPackageLoader model("model.pt2");
#ifndef EXT_TENSOR_LIBTORCH_HPP
#define EXT_TENSOR_LIBTORCH_HPP

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <dlfcn.h>
#include <ext_tensor/detail/libtorch_bridge.h>
#include <torch/library.h>

#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace ext::detail {

// PyTorch's ScalarType for each ext_dtype.
#define EXT_TORCH_TYPE_(constant, name, type, family, dlpack, torch, ...) int(at::k##torch),
inline constexpr int torch_scalar_types[] = {-1, EXT_DTYPES_(EXT_TORCH_TYPE_)};

// Looked up, so that this header needs no CUDA, and serves a libtorch that has none.
inline void *current_torch_stream(int gpu) {
  using getter = int32_t(int32_t, void **);
  static auto *get =
      reinterpret_cast<getter *>(dlsym(RTLD_DEFAULT, "aoti_torch_get_current_cuda_stream"));
  void *stream = nullptr;
  TORCH_CHECK(get && get(gpu, &stream) == 0, "libtorch_cuda gave no stream for cuda:", gpu);
  return stream;
}

// One call of an op. It keeps alive all that its arguments point to, and PyTorch allocates for it.
class torch_call : ext_torch_caller {
 public:
  explicit torch_call(const c10::FunctionSchema &schema)
      : ext_torch_caller{torch_scalar_types, int(std::size(torch_scalar_types)), nullptr,
                         allocate_for},
        schema_(schema),
        outputs_(schema.returns().size()) {}

  // Replaces the arguments at the top of the stack with the results.
  void run(const ext_op *op, torch::jit::Stack &stack) {
    const size_t count = schema_.arguments().size();
    std::vector<ext_arg> args;
    for (size_t i = 0; i < count; i++) {
      const c10::IValue &value = torch::jit::peek(stack, i, count);
      if (!value.isNone()) args.push_back(argument(schema_.arguments()[i].name().c_str(), value));
    }
    const ext_status status = ext_torch_call_(this, op, int(args.size()), args.data());
    if (thrown_) std::rethrow_exception(thrown_);
    TORCH_CHECK(status == EXT_OK, ext_last_error());
    torch::jit::drop(stack, count);
    for (size_t i = 0; i < outputs_.size(); i++) stack.push_back(result(i));
  }

 private:
  using value_type = decltype(ext_arg::as);

  ext_arg argument(const char *name, const c10::IValue &value) {
    const auto entries = value.isList() ? value.toListRef() : c10::ArrayRef<c10::IValue>(value);
    ext_arg arg = {name, EXT_ARG_INT, value.isList(), int64_t(entries.size()), {}};
    if (!entries.empty() && entries[0].isTensor()) {
      auto &described = tensors_.emplace_back();
      for (const c10::IValue &entry : entries)
        described.push_back(describe(name, entry.toTensor()));
      arg.kind = EXT_ARG_TENSOR;
      arg.as.list = described.data();
      return arg;
    }
    auto &values = values_.emplace_back();
    for (const c10::IValue &entry : entries) {
      const ext_arg one = plain_value(entry);
      arg.kind = one.kind;
      values.push_back(one.as);
    }
    if (arg.is_list) arg.as.list = values.data();
    if (!arg.is_list) arg.as = values[0];
    return arg;
  }

  static ext_arg plain_value(const c10::IValue &value) {
    if (value.isString()) return ext_arg_string(nullptr, value.toStringRef().c_str());
    if (value.isDouble()) return ext_arg_float(nullptr, value.toDouble());
    return ext_arg_int(nullptr, value.isBool() ? value.toBool() : value.toInt());
  }

  ext_torch_tensor describe(const char *name, const at::Tensor &tensor) {
    TORCH_CHECK((tensor.is_cpu() || tensor.is_cuda()) && tensor.layout() == at::kStrided,
                schema_.name(), ": ", name, " must be a strided tensor on the CPU or CUDA");
    if (tensor.is_cuda()) stream = current_torch_stream(tensor.get_device());
    return {tensor.data_ptr(),         tensor.is_cuda() ? ext_gpu(tensor.get_device()) : ext_cpu(),
            int(tensor.scalar_type()), int(tensor.dim()),
            tensor.sizes().data(),     tensor.strides().data()};
  }

  // No exception may pass through the library, which is C, so `run` throws it again.
  static bool allocate_for(ext_torch_caller *caller, ext_torch_tensor *wanted, int output,
                           int64_t entry) noexcept {
    auto &call = *static_cast<torch_call *>(caller);
    try {
      const size_t ndim = wanted->ndim;
      const at::Device device = wanted->place.kind == EXT_PLACE_GPU
                                    ? at::Device(at::kCUDA, wanted->place.index)
                                    : at::Device(at::kCPU);
      at::Tensor made =
          at::empty_strided({wanted->shape, ndim}, {wanted->strides, ndim},
                            at::device(device).dtype(at::ScalarType(wanted->scalar_type)));
      wanted->data = made.data_ptr();
      if (output < 0) call.scratch_.push_back(made);
      if (output >= 0) call.outputs_[output][entry] = made;
      return true;
    } catch (...) {
      call.thrown_ = std::current_exception();
      return false;
    }
  }

  // What was not wanted is left out of a list, and is else an undefined tensor.
  c10::IValue result(size_t output) const {
    std::vector<at::Tensor> entries;
    for (const auto &[entry, tensor] : outputs_[output]) entries.push_back(tensor);
    if (schema_.returns()[output].type()->kind() == c10::TypeKind::ListType) return entries;
    return entries.empty() ? at::Tensor() : entries[0];
  }

  const c10::FunctionSchema &schema_;
  std::deque<std::vector<ext_torch_tensor>> tensors_;
  std::deque<std::vector<value_type>> values_;
  std::vector<std::map<int64_t, at::Tensor>> outputs_;
  std::vector<at::Tensor> scratch_;
  std::exception_ptr thrown_;
};

struct torch_kernel : c10::OperatorKernel {
  explicit torch_kernel(const ext_op *op) : op(op) {}
  void operator()(const c10::OperatorHandle &handle, c10::DispatchKeySet,
                  torch::jit::Stack *stack) {
    torch_call(handle.schema()).run(op, *stack);
  }
  const ext_op *op;
};

struct torch_definition {
  const ext_op *op;
  std::string library, name, schema;
};

inline std::vector<torch_definition> torch_definitions() {
  std::vector<torch_definition> all;
  auto add = [](void *to, const ext_op *op, const char *library, const char *name,
                const char *schema) noexcept {
    static_cast<decltype(all) *>(to)->push_back({op, library, name, schema});
  };
  TORCH_CHECK(ext_torch_list_ops_(add, &all) == EXT_OK, ext_last_error());
  return all;
}

}  // namespace ext::detail

namespace ext {

// Defines each op that is loaded by now as `<library>::<op>`, for the life of the process. Call it
// again after loading another library. It throws c10::Error, as a failing op does.
inline void register_with_libtorch() {
  static std::mutex lock;
  static std::map<std::string, const ext_op *> defined;
  const std::lock_guard<std::mutex> guard(lock);
  for (const detail::torch_definition &each : detail::torch_definitions()) {
    const std::string full_name = each.library + "::" + each.name;
    if (const auto earlier = defined.find(full_name); earlier != defined.end()) {
      TORCH_CHECK(earlier->second == each.op, "another build of the library ", each.library,
                  " is registered with libtorch, and a loaded model may be using it");
      continue;
    }
    auto fragment = std::make_unique<torch::Library>(torch::Library::FRAGMENT, each.library,
                                                     std::nullopt, __FILE__, __LINE__);
    fragment->def(each.schema.c_str());
    auto kernel =
        torch::CppFunction::makeFromBoxedFunctor(std::make_unique<detail::torch_kernel>(each.op));
    fragment->impl(each.name.c_str(),
                   torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, std::move(kernel)));
    defined[full_name] = each.op;
    static auto &kept =
        *new std::vector<std::unique_ptr<torch::Library>>;  // as models may outlive statics
    kept.push_back(std::move(fragment));
  }
}

}  // namespace ext

#endif
