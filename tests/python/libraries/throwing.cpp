// C++ kernels that are left early. Each holds a lock, on which a later call would hang.
#include <ext_tensor.h>
#include <ext_tensor/shape.h>

#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

static std::mutex lock;

static ext_status fail(ext_call *call) {
  std::lock_guard<std::mutex> held(lock);
  std::string how = ext_attr_string(call, "how");
  if (how == "throws") throw std::runtime_error("100% broken");
  if (how == "overruns") return ext_status(std::vector<int>().at(1));
  if (how == "exhausts") throw std::bad_alloc();
  if (how == "throws_int") throw 7;
  if (how == "misspells") ext_attr_int(call, "misspelt");
  return EXT_OK;
}

static ext_status succeed(ext_call *) { return EXT_OK; }

static ext_status fail_in_loop(ext_call *call) {
  auto body = [](int64_t, int64_t, void *context) {
    return fail(static_cast<ext_call *>(context));
  };
  return ext_parallel_for(64, 1, body, call);
}

static ext_status fail_in_making_state(ext_call *call) {
  auto make = [](ext_call *inner) -> void * { return fail(inner), nullptr; };
  return ext_state(call, make, nullptr) ? EXT_OK : ext_last_status();
}

#define HOW "how: throws | overruns | exhausts | throws_int | misspells"
EXT_OP(in_kernel) = {.inputs = "x: float32[N]", .attrs = HOW, .cpu = fail};
EXT_OP(in_loop) = {.inputs = "x: float32[N]", .attrs = HOW, .cpu = fail_in_loop};
EXT_OP(in_state) = {.inputs = "x: float32[N]", .attrs = HOW, .cpu = fail_in_making_state};
EXT_OP(in_shape_rule) = {.inputs = "x: float32[N]", .attrs = HOW, .cpu = succeed, .shape = fail};
