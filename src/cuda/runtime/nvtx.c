/* NVTX ranges, which show each op's call in a profiler such as Nsight Systems. */
#include <nvtx3/nvToolsExt.h>
#include <pthread.h>
#include <stdatomic.h>

#include "base/error.h"
#include "cuda/gpu.h"

static pthread_once_t asked = PTHREAD_ONCE_INIT;
static nvtxDomainHandle_t domain;
static atomic_bool has_no_profiler; /* final: one attaches before the first range, or never */

/* NVTX gives a domain only if a profiler is attached. */
static void ask_for_domain(void) {
  domain = nvtxDomainCreateA("ext_tensor");
  has_no_profiler = domain == NULL;
}

OUT_OF_LINE static bool begin_if_profiled(const char *library, const char *op) {
  pthread_once(&asked, ask_for_domain);
  if (!domain) return false;
  ext_text name;
  snprintf(name.chars, sizeof name.chars, "%s.%s", library, op);
  nvtxDomainRangePushEx(domain, &(nvtxEventAttributes_t){.version = NVTX_VERSION,
                                                         .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                                                         .messageType = NVTX_MESSAGE_TYPE_ASCII,
                                                         .message.ascii = name.chars});
  return true;
}

bool gpu_begin_range(const char *library, const char *op) {
  return !has_no_profiler && begin_if_profiled(library, op);
}

void gpu_end_range(void) { nvtxDomainRangePop(domain); }
