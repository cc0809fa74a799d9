// A stand-in for the CUDA driver, NVRTC, cuBLASLt and NCCL. It copies memory, runs no kernel, and prints the work that
// reaches the card: at once, or when the graph that captured it is replayed. With IDLE_GPU_NO_GRAPHS it captures nothing.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct { FILE *file; char *work; size_t size; } Graph;
static __thread Graph *capturing;

#define WORK(...) (fprintf(capturing ? capturing->file : stdout, __VA_ARGS__), fflush(stdout))
#define IGNORE(name) int name(void) { return 0; }
#define GIVE(name, type, value) int name(type *out) { *out = value; return 0; }
#define COPY(name) int name(void *dst, void *src, size_t bytes) { memmove(dst, src, bytes); return 0; }
#define ALLOCATE(name) int name(void **out, size_t bytes) { return posix_memalign(out, 256, bytes) || !memset(*out, 0, bytes); }
#define COLLECTIVE(name) \
  int name(void *src, void *dst, long count) { return WORK("%s " #name " %ld\n", capturing ? "captured" : "collective", count); }

GIVE(cuDriverGetVersion, int, 13000) GIVE(cuDeviceGetCount, int, 1) GIVE(cuDeviceTotalMem_v2, long, 1L << 34)
GIVE(cuMemGetInfo_v2, long, 1L << 34) GIVE(cuDevicePrimaryCtxRetain, long, 1) GIVE(cuStreamCreateWithPriority, long, 1)
GIVE(cuEventCreate, long, 1) GIVE(cuModuleLoadData, long, 1)
IGNORE(cuInit) IGNORE(cuGetErrorString) IGNORE(cuDeviceGet) IGNORE(cuDeviceGetName) IGNORE(cuDeviceGetUuid_v2)
IGNORE(cuCtxGetCurrent) IGNORE(cuCtxSetCurrent) IGNORE(cuMemFree_v2) IGNORE(cuMemFreeHost) IGNORE(cuModuleUnload)
IGNORE(cuStreamDestroy_v2) IGNORE(cuStreamSynchronize) IGNORE(cuStreamWaitEvent) IGNORE(cuFuncSetAttribute) IGNORE(cuMemsetD8Async)
IGNORE(cuTensorMapEncodeTiled)
IGNORE(cuEventDestroy_v2) IGNORE(cuEventRecord) IGNORE(cuEventSynchronize) IGNORE(cuEventQuery) IGNORE(cuEventElapsedTime)
IGNORE(cuGraphExecKernelNodeSetParams_v2) IGNORE(cuGraphExecDestroy) IGNORE(cuGraphDestroy)
ALLOCATE(cuMemAlloc_v2) ALLOCATE(cuMemHostAlloc)
COPY(cuMemcpyHtoDAsync_v2) COPY(cuMemcpyDtoHAsync_v2) COPY(cuMemcpyDtoDAsync_v2)

int cuMemcpyAsync(void *dst, void *src, size_t bytes) { return memmove(dst, src, bytes), WORK("transfer %zu\n", bytes); }
int cuStreamWriteValue32_v2(void *stream, unsigned *at, unsigned value) { *at = value; return 0; }
int cuDeviceGetAttribute(int *out, int attribute) { *out = attribute == 75 ? 9 : 0; return 0; }
int cuModuleGetFunction(char **out, void *module, char *name) { *out = strdup(name); return 0; }
int cuLaunchKernelEx(void *config, char *function) { return WORK("kernel %s\n", function); }
int cuStreamEndCapture(void *stream, Graph **out) { *out = capturing; capturing = NULL; return fclose((*out)->file); }
int cuGraphInstantiateWithFlags(Graph **out, Graph *graph) { *out = graph; return 0; }
int cuGraphLaunch(Graph *graph) { return WORK("replay\n%s", graph->work); }

int cuStreamBeginCapture_v2(void) {
  if (getenv("IDLE_GPU_NO_GRAPHS")) return 1;
  capturing = calloc(1, sizeof(Graph));
  capturing->file = open_memstream(&capturing->work, &capturing->size);
  return 0;
}

int cuStreamGetCaptureInfo_v2(void *stream, int *status, void *id, void *graph, long **nodes, long *count) {
  static long node = 1;
  *nodes = &node, *count = 1;
  return 0;
}

GIVE(nvrtcVersion, int, 13) GIVE(nvrtcGetNumSupportedArchs, int, 1) GIVE(nvrtcGetSupportedArchs, int, 90)
IGNORE(nvrtcCreateProgram) IGNORE(nvrtcCompileProgram) IGNORE(nvrtcDestroyProgram) IGNORE(nvrtcGetCUBIN)
int nvrtcGetCUBINSize(void *program, long *size) { *size = 1; return 0; }

GIVE(cublasLtCreate, long, 1)
IGNORE(cublasLtDestroy) IGNORE(cublasLtMatmulDescCreate) IGNORE(cublasLtMatmulDescSetAttribute) IGNORE(cublasLtMatmulDescDestroy)
IGNORE(cublasLtMatrixLayoutCreate) IGNORE(cublasLtMatrixLayoutSetAttribute) IGNORE(cublasLtMatrixLayoutDestroy)
IGNORE(cublasLtMatmulPreferenceCreate) IGNORE(cublasLtMatmulPreferenceSetAttribute) IGNORE(cublasLtMatmulPreferenceDestroy)
long cublasLtGetVersion(void) { return 130100; }
int cublasLtMatmul(void) { return WORK("product\n"); }
int cublasLtMatmulAlgoGetHeuristic(long, long, long, long, long, long, long, int, void *, int *found) { *found = 1; return 0; }

IGNORE(ncclGetUniqueId) IGNORE(ncclCommInitRankConfig) IGNORE(ncclCommFinalize) IGNORE(ncclCommDestroy) IGNORE(ncclCommAbort)
IGNORE(ncclCommGetAsyncError)
IGNORE(ncclGetErrorString) IGNORE(ncclGetLastError) IGNORE(ncclGroupStart) IGNORE(ncclGroupEnd) IGNORE(ncclSend) IGNORE(ncclRecv)
COLLECTIVE(ncclAllReduce) COLLECTIVE(ncclAllGather) COLLECTIVE(ncclReduceScatter) COLLECTIVE(ncclBroadcast)
