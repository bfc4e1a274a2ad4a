// Stands in for the HIP and CUDA driver libraries, and gives a handler the context of a GPU call.
// The prototypes are those of hip_runtime_api.h and cuda.h, with handles as plain pointers.
// Whatever is wrong with a call is noted in `complaint`, and the call fails.

#include <stdint.h>
#include <string.h>

#include "xla/ffi/api/c_api.h"

enum { INVALID_VALUE = 1, DEVICES = 2, MOST_MODULES = 1 << 16 };
#define REQUIRE(condition) \
  if (!(condition)) return complaint = #condition, INVALID_VALUE

const char *complaint;
int ordinal;  // of the device that XLA runs on
int current_device;
int (*execute)(const void *image, const unsigned *sizes, void **parameters);

typedef struct {
  const void *image;
  int device;  // or -1, for any
  char function;  // its address is the handle of the module's one kernel
} Module;

static Module modules[MOST_MODULES];
static int module_count;
static char the_stream;
static _Thread_local const XLA_FFI_CallFrame *call;

static int load(void **module, const void *image, int device) {
  REQUIRE(module && module_count < MOST_MODULES);
  modules[module_count] = (Module){image, device};
  *module = &modules[module_count++];
  return 0;
}

static int find(void **function, Module *module, const char *name) {
  REQUIRE(function && module >= modules && module < modules + module_count);
  REQUIRE(strcmp(name, "mb_kernel") == 0);
  *function = &module->function;
  return 0;
}

static int launch(char *function, const unsigned *sizes, unsigned shared, void *stream,
                  void **parameters, void **extra) {
  Module *module = (Module *)(function - offsetof(Module, function));
  REQUIRE(module >= modules && module < modules + module_count);
  REQUIRE(module->device == -1 || module->device == ordinal);
  REQUIRE(sizes[0] && sizes[1] && sizes[2] && sizes[1] < 65536 && sizes[2] < 65536);
  REQUIRE(sizes[3] * sizes[4] * sizes[5] - 1 < 1024);
  REQUIRE(shared == 0 && stream == &the_stream && parameters && !extra);
  return execute(module->image, sizes, parameters);
}

int hipGetDevice(int *device) { return *device = current_device, 0; }

int hipSetDevice(int device) {
  REQUIRE(device >= 0 && device < DEVICES);
  return current_device = device, 0;
}

int hipModuleLoadData(void **module, const void *image) {
  const unsigned char *elf = image;
  REQUIRE(memcmp(elf, "\177ELF", 4) == 0);
  REQUIRE(elf[7] == 64 && elf[16] == 3 && elf[18] == 224);  // for HSA, linked, and for AMDGPU
  return load(module, image, current_device);
}

int hipModuleGetFunction(void **function, void *module, const char *name) {
  return find(function, module, name);
}

int hipModuleLaunchKernel(void *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                          unsigned by, unsigned bz, unsigned shared, void *stream,
                          void **parameters, void **extra) {
  return launch(function, (unsigned[]){gx, gy, gz, bx, by, bz}, shared, stream, parameters, extra);
}

int cuLibraryLoadData(void **library, const void *code, int *jit_options, void **jit_values,
                      unsigned jit_count, int *options, void **values, unsigned count) {
  REQUIRE(strstr(code, ".entry mb_kernel"));
  REQUIRE(!jit_options && !jit_values && !jit_count && !options && !values && !count);
  return load(library, code, -1);
}

int cuLibraryGetKernel(void **kernel, void *library, const char *name) {
  return find(kernel, library, name);
}

int cuLaunchKernel(void *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                   unsigned bz, unsigned shared, void *stream, void **parameters, void **extra) {
  return launch(function, (unsigned[]){gx, gy, gz, bx, by, bz}, shared, stream, parameters, extra);
}

// The elements in the call's buffer at `data`, or -1 if it has none there. Only results may change.
int64_t elements_at(const void *data, int is_written) {
  for (int64_t i = is_written ? 0 : -call->args.size; i < call->rets.size; i++) {
    const XLA_FFI_Buffer *buffer = i < 0 ? call->args.args[~i] : call->rets.rets[i];
    if (buffer->data == data && buffer->rank == 1 && (buffer->dims[0] || !data))
      return buffer->dims[0];
  }
  return -1;
}

static XLA_FFI_Error *get_stream(XLA_FFI_Stream_Get_Args *args) {
  if (args->struct_size != XLA_FFI_Stream_Get_Args_STRUCT_SIZE || args->ctx != call->ctx)
    complaint = "a malformed request for the stream";
  return args->stream = &the_stream, NULL;
}

static XLA_FFI_Error *get_ordinal(XLA_FFI_DeviceOrdinal_Get_Args *args) {
  if (args->struct_size != XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE || args->ctx != call->ctx)
    complaint = "a malformed request for the device";
  return args->device_ordinal = ordinal, NULL;
}

// Passes on a call from XLA's CPU client, as if it came from a GPU's.
XLA_FFI_Error *as_on_a_gpu(XLA_FFI_Handler *handler, const XLA_FFI_CallFrame *frame) {
  XLA_FFI_Api api = *frame->api;
  XLA_FFI_CallFrame copy = *frame;
  api.XLA_FFI_Stream_Get = get_stream, api.XLA_FFI_DeviceOrdinal_Get = get_ordinal;
  copy.api = &api, call = &copy;
  return handler(&copy);
}
