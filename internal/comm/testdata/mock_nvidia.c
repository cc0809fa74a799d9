// A stand-in for the CUDA driver and NCCL, which prints how it is called and moves no data.
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct { unsigned char bytes[128]; } UniqueID;
static __thread void *context;
static __thread int depth;
static volatile int aborted, asyncError;

static int say(const char *format, ...) {
  va_list args;
  va_start(args, format);
  vprintf(format, args);
  va_end(args);
  putchar('\n');
  return fflush(stdout);
}

int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuCtxGetCurrent(void **out) { *out = context; return 0; }
int cuCtxSetCurrent(void *in) { context = in; return 0; }
int cuMemcpyDtoDAsync_v2(long dst, long src, long bytes, long stream) {
  return say("copy dst=%ld src=%ld bytes=%ld stream=%ld", dst, src, bytes, stream);
}

const char *ncclGetErrorString(int code) { return code == 6 ? "remote error" : "other error"; }
const char *ncclGetLastError(void *comm) { return "link down"; }
int ncclGetUniqueId(UniqueID *id) {
  for (int i = 0; i < 128; i++) id->bytes[i] = 255 - i;
  return 0;
}
int ncclCommInitRank(long *comm, int size, UniqueID id, int rank) {
  for (int i = 0; i < 128; i++) if (id.bytes[i] != 255 - i) return 4;
  *comm = 77;
  return say("init rank=%d size=%d context=%ld host=%s net=%s on=%s", rank, size, (long)context,
             getenv("NCCL_HOSTID"), getenv("NCCL_NET"), getenv("NCCL_SOCKET_IFNAME"));
}
int ncclCommDestroy(long comm) { return say("destroy comm=%ld", comm); }
int ncclCommAbort(long comm) { say("abort comm=%ld", comm); aborted = 1; return 0; }
int ncclCommGetAsyncError(long comm, int *error) { *error = asyncError; return 0; }
int ncclGroupStart(void) { depth++; return 0; }
int ncclGroupEnd(void) { return --depth ? 5 : say("launch"); }

#define ENQUEUE(name, extra) \
  (depth != 1 || comm != 77 ? 5 : say(name " src=%ld dst=%ld count=%ld type=%d with=%d stream=%ld", src, dst, count, type, extra, stream))
int ncclAllGather(long src, long dst, long count, int type, long comm, long stream) { return ENQUEUE("gather", 0); }
int ncclReduceScatter(long src, long dst, long count, int type, int op, long comm, long stream) { return ENQUEUE("scatter", op); }
int ncclBroadcast(long src, long dst, long count, int type, int root, long comm, long stream) { return ENQUEUE("broadcast", root); }

// A count of 404 waits for a rank that never comes, and 500 breaks the network.
int ncclAllReduce(long src, long dst, long count, int type, int op, long comm, long stream) {
  if (count != 404 && count != 500) return ENQUEUE("reduce", op);
  say("waiting");
  if (count == 500) asyncError = 6;
  while (!aborted) usleep(1000);
  return 3;
}
