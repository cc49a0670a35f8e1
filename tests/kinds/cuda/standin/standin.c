/* A host-memory stand-in for the CUDA runtime and driver, for tests only.
 *
 * It lets an unmodified CUDA build of PyTorch run its host-side code (caching
 * allocator, streams, autograd threads, exit paths) on a machine with no GPU.
 * Kernels do NOT run: a value computed on the "device" is meaningless.
 * No NVIDIA header is needed. build.py builds it, to be loaded with LD_PRELOAD.
 *
 *   STANDIN_LOG=path    append "pid tid thread-name function rc" per call
 *   STANDIN_DEVICES=n   number of devices (default 2)
 *   STANDIN_CTX_MS=n    time that creating a primary context takes
 *   STANDIN_EXIT_MS=n   time that the driver's exit handler takes
 *   STANDIN_HOLD=fn[@t] on non-main threads [named t...], calls to fn wait for teardown
 *   STANDIN_HOLD_MS=n   ... but for at most this long (default 3000)
 *   STANDIN_KEEPS=1     keep descriptors open, as the driver and NCCL are known to
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <netinet/in.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

enum { OK = 0, BAD_VALUE = 1, NO_MEMORY = 2, NOT_INIT = 3, UNLOADING = 4, BAD_DEVICE = 101,
       BAD_STATE = 401, NOT_SUPPORTED = 801, IN_CAPTURE = 900, CAPTURE_BROKEN = 901 };
enum { MAX_DEV = 8, HOST = -1 };
#define TOTAL ((size_t)4 << 30)

typedef struct { unsigned x, y, z; } dim3;
typedef struct { char bytes[64]; } ipc_handle;
typedef struct { int capture; } stream; /* 0 none, 1 active, 2 invalidated */
typedef struct block { char *at; size_t size; int dev; struct block *next; } block;

static atomic_int inited, unloading, forked, active[MAX_DEV], sticky;
static atomic_long calls;
static __thread int cur, bound, last_error, capture_mode;
enum { RELAXED = 2 };
static stream *_Atomic capturing; /* one capture at a time, always "global" mode */
static block *blocks;
static size_t used[MAX_DEV];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int log_fd = -1, devices, ctx_ms, exit_ms, hold_ms, keeps;
static char *hold, *hold_thread;

static int env_int(const char *name, int fallback) { const char *v = getenv(name); return v ? atoi(v) : fallback; }
static void before_fork(void) { pthread_mutex_lock(&lock); }
static void after_fork(void) { pthread_mutex_unlock(&lock); }
static void in_child(void) { after_fork(); if (inited) forked = 1; }

/* The environment is read at load (or on request), never per call: getenv races with setenv. */
void standin_configure(void) {
  if (getenv("STANDIN_LOG")) log_fd = open(getenv("STANDIN_LOG"), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
  if (getenv("STANDIN_HOLD")) hold_thread = strdup(getenv("STANDIN_HOLD")), hold = strsep(&hold_thread, "@");
  devices = env_int("STANDIN_DEVICES", 2);
  if (devices > MAX_DEV) devices = MAX_DEV;
  ctx_ms = env_int("STANDIN_CTX_MS", 0);
  exit_ms = env_int("STANDIN_EXIT_MS", 0);
  hold_ms = env_int("STANDIN_HOLD_MS", 3000);
  keeps = env_int("STANDIN_KEEPS", 0);
}
__attribute__((constructor)) static void load(void) {
  standin_configure();
  pthread_atfork(before_fork, after_fork, in_child);
}

static int note(const char *what, int rc) {
  if (log_fd < 0) return rc;
  char name[17] = "", line[160];
  prctl(PR_GET_NAME, name);
  for (char *c = name; *c; c++) if (*c == ' ') *c = '_';
  int n = snprintf(line, sizeof line, "%d %d %s %s %d\n", getpid(), gettid(), name, what, rc);
  if (write(log_fd, line, n) < 0) log_fd = -1;
  return rc;
}
static int done(const char *fn, int rc) { calls++; return note(fn, rc); }

static void teardown(void) {
  if (forked) return;
  unloading = 1;
  note("#teardown", 0);
  usleep(exit_ms * 1000);
}

/* /dev/full stands for a device node whose name the plugin does not know. */
static void keep_driver_descriptors(void) {
  int ends[2];
  if (!keeps || pipe2(ends, O_CLOEXEC)) return;
  open("/dev/full", O_RDWR | O_CLOEXEC);
  eventfd(0, EFD_CLOEXEC);
}

static void keep_listener(void) {
  struct sockaddr_in local = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (!bind(fd, (void *)&local, sizeof local)) listen(fd, 1);
}

static int driver_up(void) {
  if (forked) return NOT_INIT;
  /* Registered here, not at load: its order against torch's statics decides who crashes. */
  if (!atomic_exchange(&inited, 1)) { note("#init", 0); keep_driver_descriptors(); atexit(teardown); }
  return unloading ? UNLOADING : OK;
}

static int context_up(int dev) {
  if (dev < 0 || dev >= devices) return BAD_DEVICE;
  if (!active[dev]) {
    usleep(ctx_ms * 1000);
    if (unloading) return UNLOADING;
    if (!atomic_exchange(&active[dev], 1)) note("#context", dev), keep_driver_descriptors();
  }
  cur = dev, bound = 1;
  return OK;
}

/* What a call needs before it can run. */
enum need { NOTHING, WAS_INIT, INIT, CONTEXT, SYNC };
static int held(const char *fn) {
  if (!hold || strcmp(hold, fn) || gettid() == getpid()) return 0;
  char name[17] = "";
  prctl(PR_GET_NAME, name);
  return !hold_thread || !strncmp(name, hold_thread, strlen(hold_thread));
}
static int enter(const char *fn, enum need need) {
  if (held(fn)) {
    note("#hold", 0);
    for (int ms = 0; ms < hold_ms && !unloading; ms++) usleep(1000);
  }
  if (need == NOTHING) return OK;
  if (need == WAS_INIT && !inited) return NOT_INIT;
  int rc = driver_up();
  if (rc || need < CONTEXT) return rc;
  if ((rc = context_up(cur)) || (rc = sticky)) return rc;
  stream *s = capturing;
  if (need == SYNC && s && capture_mode != RELAXED) { s->capture = 2; return IN_CAPTURE; }
  return OK;
}

/* RT: runtime call, remembers its error. DRV: any other library. The body may set rc. */
#define RT(fn, need, args, ...) \
  int fn args { int rc = enter(#fn, need); if (!rc) { __VA_ARGS__; } if (rc) last_error = rc; return done(#fn, rc); }
#define DRV(fn, need, args, ...) \
  int fn args { int rc = enter(#fn, need); if (!rc) { __VA_ARGS__; } return done(#fn, rc); }

/* ---- controls for tests: ctypes.CDLL(None).standin_...() ---- */
long standin_calls(void) { return calls; }
int standin_inited(void) { return inited; }
int standin_context(int dev) { return active[dev]; }
void standin_fault(int code) { sticky = code; } /* 700 illegal address, 710 device assert */

/* For torch.cuda.memory.CUDAPluggableAllocator. */
void *standin_alloc(long size, int device, void *stream) { return calloc(1, size + 1); }
void standin_free(void *at, long size, int device, void *stream) { free(at); }

/* ---- errors ---- */
static const struct { int code; const char *name, *text; } errors[] = {
  {0, "cudaSuccess", "no error"}, {1, "cudaErrorInvalidValue", "invalid argument"},
  {2, "cudaErrorMemoryAllocation", "out of memory"}, {3, "cudaErrorInitializationError", "initialization error"},
  {4, "cudaErrorCudartUnloading", "driver shutting down"}, {801, "cudaErrorNotSupported", "operation not supported"}};
/* cudaGetErrorString and cudaGetErrorName are left to NVIDIA's libcudart, so the wording is real. */
static int describe(int code, const char **out, int name) {
  *out = "stand-in error";
  for (size_t i = 0; i < sizeof errors / sizeof *errors; i++)
    if (errors[i].code == code) *out = name ? errors[i].name : errors[i].text;
  return OK;
}
int cuGetErrorString(int code, const char **out) { return describe(code, out, 0); }
int cuGetErrorName(int code, const char **out) { return describe(code, out, 1); }
int cudaPeekAtLastError(void) { return done(__func__, last_error); }
int cudaGetLastError(void) { int rc = last_error; last_error = 0; return done(__func__, rc); }

/* ---- devices ---- */
static int runtime_major(void) {
  void *h = dlopen("libcudart.so.13", RTLD_NOW | RTLD_NOLOAD);
  if (h) return 13;
  return dlopen("libcudart.so.12", RTLD_NOW | RTLD_NOLOAD) ? 12 : 11;
}
/* struct cudaDeviceProp by byte offset; CUDA 13 dropped fields, which moved the later ones. */
static int properties(char *p, int dev) {
  if (dev < 0 || dev >= devices) return BAD_DEVICE;
  int v13 = runtime_major() >= 13;
  memset(p, 0, 700);
  strcpy(p, "CUDA stand-in (no GPU)");
#define PUT(type, at, value) *(type *)(p + (at)) = (value)
  PUT(size_t, 288, TOTAL); PUT(size_t, 296, 49152); PUT(int, 304, 65536); PUT(int, 308, 32);
  for (int at = 320; at <= 332; at += 4) PUT(int, at, 1024);             /* threads per block */
  PUT(int, 336, INT32_MAX); PUT(int, 340, 65535); PUT(int, 344, 65535);  /* grid */
  PUT(int, 360, 8); PUT(int, 364, 0);                                    /* sm_80 */
  PUT(int, v13 ? 384 : 388, 4); PUT(int, v13 ? 604 : 624, 2048);         /* SMs, threads per SM */
  return OK;
}
static int attribute(int id) {
  switch (id) { case 1: return 1024; case 8: return 49152; case 10: return 32; case 16: return 4;
                case 39: return 2048; case 75: return 8; default: return 0; }
}
RT(cudaDriverGetVersion, NOTHING, (int *v), *v = 13000)
RT(cudaRuntimeGetVersion, NOTHING, (int *v), *v = runtime_major() * 1000)
RT(cudaGetDeviceCount, INIT, (int *n), *n = devices)
RT(cudaGetDevice, INIT, (int *d), *d = cur)
RT(cudaSetDevice, INIT, (int d), rc = context_up(d)) /* eager, as in CUDA 12 and later */
RT(cudaGetDeviceProperties, INIT, (char *p, int d), rc = properties(p, d))
RT(cudaGetDeviceProperties_v2, INIT, (char *p, int d), rc = properties(p, d))
RT(cudaDeviceGetAttribute, INIT, (int *v, int id, int d), *v = attribute(id))
RT(cudaDeviceCanAccessPeer, INIT, (int *v, int a, int b), *v = 0)
RT(cudaDeviceGetPCIBusId, INIT, (char *s, int n, int d), snprintf(s, n, "0000:%02x:00.0", d))
RT(cudaDeviceGetStreamPriorityRange, CONTEXT, (int *lo, int *hi), *lo = 0, *hi = -3)
RT(cudaDeviceSynchronize, SYNC, (void))

/* ---- memory ---- */
static int track(void *at, size_t size, int dev) {
  block *b = malloc(sizeof *b);
  pthread_mutex_lock(&lock);
  *b = (block){at, size, dev, blocks}, blocks = b;
  if (dev != HOST) used[dev] += size;
  pthread_mutex_unlock(&lock);
  return OK;
}
static size_t untrack(void *at) {
  size_t size = 0;
  pthread_mutex_lock(&lock);
  for (block **link = &blocks, *b; (b = *link); link = &b->next)
    if (b->at == at) { size = b->size; if (b->dev != HOST) used[b->dev] -= size; *link = b->next; free(b); break; }
  pthread_mutex_unlock(&lock);
  return size;
}
/* mmap, not malloc: torch reads sizes back from "kernels", so fresh memory must be zero. */
static int allocate(void **out, size_t size, int dev) {
  if (!size) return *out = NULL, OK;
  if (dev != HOST && size > TOTAL - used[dev]) return NO_MEMORY;
  *out = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return *out == MAP_FAILED ? NO_MEMORY : track(*out, size, dev);
}
static void release(void *at) { size_t size = untrack(at); if (size) munmap(at, size); }
static void locate(int *attributes, const char *at) { /* type: 0 unknown, 1 pinned, 2 device */
  attributes[0] = attributes[1] = 0;
  pthread_mutex_lock(&lock);
  for (block *b = blocks; b; b = b->next)
    if (at >= b->at && at < b->at + b->size) attributes[0] = b->dev == HOST ? 1 : 2, attributes[1] = b->dev == HOST ? 0 : b->dev;
  pthread_mutex_unlock(&lock);
}
RT(cudaMalloc, CONTEXT, (void **p, size_t n), rc = allocate(p, n, cur))
RT(cudaHostAlloc, CONTEXT, (void **p, size_t n, unsigned f), rc = allocate(p, n, HOST))
RT(cudaFree, CONTEXT, (void *p), release(p))
RT(cudaFreeHost, CONTEXT, (void *p), release(p))
RT(cudaHostRegister, CONTEXT, (void *p, size_t n, unsigned f), track(p, n, HOST))
RT(cudaHostUnregister, CONTEXT, (void *p), untrack(p))
RT(cudaPointerGetAttributes, INIT, (int *a, const void *p), locate(a, p))
RT(cudaMemGetInfo, CONTEXT, (size_t *f, size_t *t), *t = TOTAL, *f = TOTAL - used[cur])
RT(cudaMemcpy, SYNC, (void *d, const void *s, size_t n, int k), memmove(d, s, n))
RT(cudaMemcpyAsync, CONTEXT, (void *d, const void *s, size_t n, int k, stream *q), memmove(d, s, n))
RT(cudaMemcpyPeerAsync, CONTEXT, (void *d, int a, const void *s, int b, size_t n, stream *q), memmove(d, s, n))
RT(cudaMemset, CONTEXT, (void *d, int v, size_t n), memset(d, v, n))
RT(cudaMemsetAsync, CONTEXT, (void *d, int v, size_t n, stream *q), memset(d, v, n))
/* The stream-ordered allocator: one pool a device, which reserves just what is in use. */
RT(cudaMallocAsync, CONTEXT, (void **p, size_t n, stream *q), rc = allocate(p, n, cur))
RT(cudaFreeAsync, CONTEXT, (void *p, stream *q), release(p))
RT(cudaDeviceGetDefaultMemPool, CONTEXT, (size_t **pool, int d), *pool = &used[d])
RT(cudaMemPoolSetAttribute, CONTEXT, (void))
RT(cudaMemPoolGetAttribute, CONTEXT, (size_t *pool, int id, uint64_t *value), *value = *pool)
RT(cudaMemPoolTrimTo, CONTEXT, (void))
/* IPC: the producer side only. A consumer's cudaIpcOpen* is refused. */
RT(cudaIpcGetMemHandle, CONTEXT, (ipc_handle *h, void *p), memset(h, 0, sizeof *h))
RT(cudaIpcGetEventHandle, CONTEXT, (ipc_handle *h, void *e), memset(h, 0, sizeof *h))

/* ---- streams, events, graph capture: all work is complete at once ---- */
static uint64_t captures;
static char token; /* a non-null opaque handle */
static int capture_of(stream *s) { return s && s == capturing ? s->capture : 0; }
RT(cudaStreamCreate, CONTEXT, (stream **s), *s = calloc(1, sizeof **s))
RT(cudaStreamCreateWithFlags, CONTEXT, (stream **s, unsigned f), *s = calloc(1, sizeof **s))
RT(cudaStreamCreateWithPriority, CONTEXT, (stream **s, unsigned f, int p), *s = calloc(1, sizeof **s))
RT(cudaStreamDestroy, CONTEXT, (stream *s), free(s))
RT(cudaStreamGetPriority, CONTEXT, (stream *s, int *p), *p = 0)
RT(cudaStreamSynchronize, SYNC, (void))
RT(cudaStreamQuery, SYNC, (void))
RT(cudaStreamWaitEvent, CONTEXT, (void))
RT(cudaEventCreate, CONTEXT, (void **e), *e = &token)
RT(cudaEventCreateWithFlags, CONTEXT, (void **e, unsigned f), *e = &token)
RT(cudaEventRecord, CONTEXT, (void))
RT(cudaEventRecordWithFlags, CONTEXT, (void))
RT(cudaEventQuery, CONTEXT, (void))
RT(cudaEventSynchronize, SYNC, (void))
RT(cudaEventDestroy, CONTEXT, (void))
RT(cudaEventElapsedTime, CONTEXT, (float *ms), *ms = 0)
RT(cudaThreadExchangeStreamCaptureMode, INIT, (int *mode), int old = capture_mode; capture_mode = *mode; *mode = old)
RT(cudaStreamIsCapturing, CONTEXT, (stream *s, int *status), *status = capture_of(s))
RT(cudaStreamGetCaptureInfo, CONTEXT, (stream *s, int *status, uint64_t *id), *status = capture_of(s); if (id) *id = captures)
RT(cudaStreamBeginCapture, CONTEXT, (stream *s, int mode), if (!s || capturing) rc = IN_CAPTURE; else s->capture = 1, captures++, capturing = s)
RT(cudaStreamEndCapture, CONTEXT, (stream *s, void **graph),
   if (!capture_of(s)) rc = BAD_STATE; else rc = s->capture == 2 ? CAPTURE_BROKEN : OK, *graph = rc ? NULL : &token, capturing = NULL)
RT(cudaGraphGetNodes, CONTEXT, (void *g, void *nodes, size_t *n), *n = 1)
RT(cudaGraphInstantiateWithFlags, CONTEXT, (void **exec), *exec = &token)
RT(cudaGraphLaunch, CONTEXT, (void))
RT(cudaGraphDestroy, CONTEXT, (void))
RT(cudaGraphExecDestroy, CONTEXT, (void))

/* ---- kernels: accepted, never run ---- */
static void *fat_binary;
void **__cudaRegisterFatBinary(void *b) { return &fat_binary; }
void __cudaRegisterFatBinaryEnd(void) {}
void __cudaUnregisterFatBinary(void) {}
void __cudaRegisterFunction(void) {}
void __cudaRegisterVar(void) {}
char __cudaInitModule(void) { return 1; }
unsigned __cudaPushCallConfiguration(void) { return 0; }
int __cudaPopCallConfiguration(void) { return OK; }
int __cudaGetKernel(void **kernel, const void *fn) { *kernel = &token; return OK; }
RT(__cudaLaunchKernel, CONTEXT, (void))
RT(cudaLaunchKernel, CONTEXT, (void))
RT(cudaLaunchKernelExC, CONTEXT, (void))
RT(cudaFuncSetAttribute, CONTEXT, (void))
RT(cudaFuncGetAttributes, CONTEXT, (int *a), memset(a, 0, 56), a[6] = 1024, a[8] = a[9] = 80)
RT(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, CONTEXT, (int *n), *n = 1)

/* ---- cuBLAS: just enough for float32 matmul to take its workspace from torch's allocator ---- */
DRV(cublasCreate_v2, CONTEXT, (void **h), *h = malloc(1))
DRV(cublasDestroy_v2, NOTHING, (void *h), free(h))
DRV(cublasSetStream_v2, NOTHING, (void))
DRV(cublasSetWorkspace_v2, NOTHING, (void))
DRV(cublasSetMathMode, NOTHING, (void))
DRV(cublasSgemm_v2, CONTEXT, (void))

/* ---- cuDNN: just enough for nn.RNN(4, 4, num_layers=2) to take its dropout state from torch's allocator ---- */
typedef struct { int dims[3]; } descriptor;
#define CREATES(fn) DRV(fn, NOTHING, (void **handle), *handle = calloc(1, sizeof(descriptor)))
#define ACCEPTS(fn) DRV(fn, NOTHING, (void))
#define DESCRIPTOR(what) CREATES(cudnnCreate##what##Descriptor) ACCEPTS(cudnnDestroy##what##Descriptor)
CREATES(cudnnCreate)
DESCRIPTOR(Dropout) DESCRIPTOR(RNN) DESCRIPTOR(RNNData) DESCRIPTOR(Tensor) DESCRIPTOR(Filter)
ACCEPTS(cudnnSetStream) ACCEPTS(cudnnSetDropoutDescriptor) ACCEPTS(cudnnRestoreDropoutDescriptor)
ACCEPTS(cudnnSetRNNDescriptor_v8) ACCEPTS(cudnnSetRNNDataDescriptor) ACCEPTS(cudnnSetTensorNdDescriptor)
ACCEPTS(cudnnSetFilterNdDescriptor) ACCEPTS(cudnnRNNForward)
DRV(cudnnDropoutGetStatesSize, NOTHING, (void *h, size_t *size), *size = 2211840)
DRV(cudnnGetRNNTempSpaceSizes, NOTHING, (void *h, void *rnn, int mode, void *x, size_t *work, size_t *reserve),
    *work = 512; if (reserve) *reserve = 512)
/* In floats: two matrices of 16 for each of the two layers, and then two biases of 4 for each. */
DRV(cudnnGetRNNWeightSpaceSize, NOTHING, (void *h, void *rnn, size_t *size), *size = 80 * sizeof(float))
DRV(cudnnGetRNNWeightParams, NOTHING,
    (void *h, void *rnn, int layer, size_t size, float *weights, int id,
     descriptor *matrix, void **matrix_at, descriptor *bias, void **bias_at),
    if (matrix) *matrix = (descriptor){{1, 4, 4}};
    if (bias) *bias = (descriptor){{1, 4, 1}};
    if (matrix_at) *matrix_at = weights + layer * 32 + id * 16;
    if (bias_at) *bias_at = weights + 64 + layer * 8 + id * 4)
DRV(cudnnGetTensorNdDescriptor, NOTHING, (descriptor *d, int asked, int *type, int *count, int *dims, int *strides),
    *type = 0, *count = 3; for (int i = 0; i < 3; i++) dims[i] = d->dims[i], strides[i] = 1)

/* ---- NCCL: one rank; enough to run torch's watchdog thread ---- */
DRV(ncclGetUniqueId, NOTHING, (char *id), memset(id, 0, 128))
/* NCCL's first communicator opens two listeners for monitoring, which it closes only at exit. */
static int communicators;
DRV(ncclCommInitRankConfig, CONTEXT, (void **comm), *comm = malloc(1);
    if (keeps && !communicators++) keep_listener(), keep_listener())
DRV(ncclCommGetAsyncError, NOTHING, (void *comm, int *error), *error = 0)
DRV(ncclGroupStart, NOTHING, (void)) DRV(ncclGroupEnd, NOTHING, (void)) DRV(ncclAllReduce, CONTEXT, (void))
DRV(ncclCommFinalize, NOTHING, (void)) DRV(ncclCommDestroy, NOTHING, (void)) DRV(ncclCommAbort, NOTHING, (void))

/* ---- driver API and NVML; found through the libcuda.so.1 and libnvidia-ml.so.1 shims ---- */
DRV(cuInit, INIT, (unsigned flags))
DRV(cuDriverGetVersion, NOTHING, (int *v), *v = 13000)
DRV(cuDeviceGetCount, WAS_INIT, (int *n), *n = devices)
DRV(cuDeviceGet, WAS_INIT, (int *d, int i), *d = i; if (i < 0 || i >= devices) rc = BAD_DEVICE)
DRV(cuDeviceGetAttribute, WAS_INIT, (int *v, int id, int d), *v = attribute(id))
DRV(cuDevicePrimaryCtxGetState, WAS_INIT, (int d, unsigned *flags, int *on),
    if (d < 0 || d >= devices) rc = BAD_DEVICE; else *flags = 0, *on = active[d])
DRV(cuDevicePrimaryCtxRetain, WAS_INIT, (intptr_t *ctx, int d),
    int was = cur, was_bound = bound; rc = context_up(d); *ctx = d + 1, cur = was, bound = was_bound)
DRV(cuCtxGetCurrent, WAS_INIT, (intptr_t *ctx), *ctx = bound ? cur + 1 : 0)
DRV(cuCtxSetCurrent, WAS_INIT, (intptr_t ctx), bound = ctx != 0; if (ctx) cur = ctx - 1)
DRV(nvmlInit, NOTHING, (void))
DRV(nvmlInit_v2, NOTHING, (void))
DRV(nvmlDeviceGetCount_v2, NOTHING, (unsigned *n), *n = devices)
/* torch asserts that these exist before it will word an out-of-memory error. */
#define NVML_REFUSE(fn) DRV(fn, NOTHING, (void), rc = 3 /* NVML_ERROR_NOT_SUPPORTED */)
NVML_REFUSE(nvmlDeviceGetHandleByPciBusId_v2) NVML_REFUSE(nvmlDeviceGetComputeRunningProcesses)
NVML_REFUSE(nvmlDeviceGetNvLinkRemoteDeviceType) NVML_REFUSE(nvmlDeviceGetNvLinkRemotePciInfo_v2)
NVML_REFUSE(nvmlSystemGetCudaDriverVersion_v2) NVML_REFUSE(nvmlDeviceGetGpuFabricInfoV)

static int refuse_driver_call(void) { return done("unmodelled-driver-call", NOT_SUPPORTED); }
static void *entry_point(const char *name) { void *fn = dlsym(RTLD_DEFAULT, name); return fn ? fn : (void *)refuse_driver_call; }
RT(cudaGetDriverEntryPointByVersion, NOTHING, (const char *name, void **fn, unsigned v, uint64_t f, int *found),
   *fn = entry_point(name); if (found) *found = 0)
RT(cudaGetDriverEntryPoint, NOTHING, (const char *name, void **fn, uint64_t f, int *found), *fn = entry_point(name); if (found) *found = 0)

/* ---- the rest of what torch imports: logged and refused, never passed to the real runtime ---- */
#define REFUSE(fn) RT(fn, NOTHING, (void), rc = NOT_SUPPORTED)
#include "refused.h"
