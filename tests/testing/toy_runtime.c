/* An OpenMP runtime with two devices in host memory. -DFAULT=name plants one fault in it.

   It is linked to libgomp, which supplies the threads and the default device. Its tasks wait until taskwait,
   which runs them as far out of order as their depend objects allow. */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
  NONE, SWAPPED_DIMENSION, DROPPED_OFFSET, BYTE_TOO_MANY, CRASH, HANG, EXIT, FLAT_BYTE_TOO_MANY,
  FLAT_DROPPED_OFFSET, NO_PEER_COPY, NARROW_PITCH, WIDE_MEMSET, NO_ORDER, SET_FOLLOWS_NOTHING, RANK_3_ONLY,
  STAYS_PRESENT, INVALID_IS_IGNORED, FAILS_WHEN_OLD, CRASH_AT_LOAD
};
enum { HOST = 2, INVALID = -4, IN = 1, INOUTSET = 5, SLACK = 64, MOST = 64, MOST_DIMS = 16 };

typedef struct { void *address; intptr_t kind; } depend;

__attribute__((constructor)) static void load(void) { if (FAULT == CRASH_AT_LOAD) raise(SIGSEGV); }

static int is_host(int device)
{
  if (device == INVALID && FAULT != INVALID_IS_IGNORED)
    abort();
  return device != 0 && device != 1;
}

int omp_in_explicit_task(void) { return 0; }
int omp_get_num_devices(void) { return HOST; }
int omp_get_initial_device(void) { return HOST; }
int omp_get_device_num(void) { return HOST; }

/* The slack keeps a planted overrun from damaging the heap. */
void *omp_target_alloc(size_t size, int device) { return is_host(device), malloc(size + SLACK); }
void omp_target_free(void *ptr, int device) { is_host(device), free(ptr); }
int omp_target_is_accessible(const void *ptr, size_t size, int device) { return is_host(device); }

void *omp_target_memset(void *ptr, int value, size_t count, int device)
{
  is_host(device);
  return memset(ptr, value, FAULT == WIDE_MEMSET ? (count + 3) / 4 * 4 : count);
}

int omp_target_memcpy(char *dst, const char *src, size_t length, size_t dst_offset, size_t src_offset,
                      int dst_device, int src_device)
{
  static int calls;
  int is_peer = !is_host(dst_device) & !is_host(src_device) && dst_device != src_device;
  if ((FAULT == NO_PEER_COPY && is_peer) || (FAULT == FAILS_WHEN_OLD && ++calls > 10))
    return 22;
  if (FAULT == FLAT_DROPPED_OFFSET && is_host(dst_device))
    src_offset = 0;
  memmove(dst + dst_offset, src + src_offset, length + (FAULT == FLAT_BYTE_TOO_MANY));
  return 0;
}

static size_t stride(size_t size, int rank, const size_t *dimensions)
{
  for (int axis = 1; axis < rank; axis++)
    size *= dimensions[FAULT == SWAPPED_DIMENSION ? axis - 1 : axis];
  return FAULT == NARROW_PITCH ? (uint32_t)size : size;
}

int omp_target_memcpy_rect(char *dst, const char *src, size_t size, int rank, const size_t *volume,
                           const size_t *dst_offsets, const size_t *src_offsets, const size_t *dst_dimensions,
                           const size_t *src_dimensions, int dst_device, int src_device)
{
  is_host(dst_device), is_host(src_device);
  if (!dst && !src)
    return FAULT == RANK_3_ONLY ? 3 : MOST_DIMS;
  if (rank < 1 || (FAULT == RANK_3_ONLY && rank > 3))
    return 22;
  if (rank >= 2 && size >= 3 && size % 2 && dst_device == 1) {
    if (FAULT == CRASH) raise(SIGSEGV);
    if (FAULT == HANG) pause();
    if (FAULT == EXIT) fputs("toy: \x1b<odd> & unloved\n", stderr), exit(3);
  }
  size_t dst_stride = stride(size, rank, dst_dimensions), src_stride = stride(size, rank, src_dimensions);
  dst += dst_offsets[0] * dst_stride;
  src += FAULT == DROPPED_OFFSET && rank == 2 ? 0 : src_offsets[0] * src_stride;
  if (rank == 1)
    memmove(dst, src, volume[0] * size + (FAULT == BYTE_TOO_MANY));
  for (size_t i = 0; rank > 1 && i < volume[0]; i++)
    omp_target_memcpy_rect(dst + i * dst_stride, src + i * src_stride, size, rank - 1, volume + 1,
                           dst_offsets + 1, src_offsets + 1, dst_dimensions + 1, src_dimensions + 1,
                           dst_device, src_device);
  return 0;
}

static struct association { const char *here, *there; size_t size; } associations[HOST][MOST];

static struct association *holding(const char *ptr, int device)
{
  for (struct association *a = associations[device]; a < associations[device] + MOST; a++)
    if (ptr ? a->here <= ptr && ptr < a->here + a->size : !a->here)
      return a;
  return NULL;
}

const void *omp_get_mapped_ptr(const char *ptr, int device)
{
  if (is_host(device) || !ptr)
    return ptr;
  struct association *a = holding(ptr, device);
  return a ? a->there + (ptr - a->here) : NULL;
}

int omp_target_is_present(const void *ptr, int device) { return omp_get_mapped_ptr(ptr, device) != NULL; }

int omp_target_associate_ptr(const char *here, const char *there, size_t size, size_t offset, int device)
{
  if (is_host(device))
    return 22;
  if (holding(here, device))
    return omp_get_mapped_ptr(here, device) != there + offset;
  *holding(NULL, device) = (struct association){here, there + offset, size};
  return 0;
}

int omp_target_disassociate_ptr(const char *here, int device)
{
  if (is_host(device) || !holding(here, device))
    return 22;
  if (FAULT != STAYS_PRESENT)
    *holding(here, device) = (struct association){0};
  return 0;
}

static struct task {
  enum { DONE, FLAT, RECT, SET } kind;
  char *dst;
  const char *src;
  size_t size, offsets[2];
  const size_t *lists[5];
  int number, devices[2], count;
  depend objects[4];
} tasks[MOST];
static int task_count;

static void add(struct task task, int count, const depend *objects)
{
  for (task.count = 0; task.count < count; task.count++)
    task.objects[task.count] = objects[task.count];
  tasks[task_count++] = task;
}

static int must_follow(const struct task *later, const struct task *earlier)
{
  for (const depend *a = later->objects; a < later->objects + later->count; a++)
    for (const depend *b = earlier->objects; b < earlier->objects + earlier->count; b++) {
      int is_one_set = a->kind == b->kind && (a->kind == IN || a->kind == INOUTSET);
      if (a->address == b->address && !is_one_set && !(FAULT == SET_FOLLOWS_NOTHING && a->kind == INOUTSET))
        return FAULT != NO_ORDER;
    }
  return 0;
}

static void run(struct task *t)
{
  for (int earlier = t - tasks - 1; earlier >= 0; earlier--)
    if (tasks[earlier].kind != DONE && must_follow(t, tasks + earlier))
      run(tasks + earlier);
  if (t->kind == FLAT)
    omp_target_memcpy(t->dst, t->src, t->size, t->offsets[0], t->offsets[1], t->devices[0], t->devices[1]);
  if (t->kind == RECT)
    omp_target_memcpy_rect(t->dst, t->src, t->size, t->number, t->lists[0], t->lists[1], t->lists[2],
                           t->lists[3], t->lists[4], t->devices[0], t->devices[1]);
  if (t->kind == SET)
    omp_target_memset(t->dst, t->number, t->size, t->devices[0]);
  t->kind = DONE;
}

void GOMP_taskwait(void)
{
  while (task_count)
    run(tasks + --task_count);
}

int omp_target_memcpy_async(char *dst, const char *src, size_t length, size_t dst_offset, size_t src_offset,
                            int to, int from, int count, const depend *objects)
{
  add((struct task){FLAT, dst, src, length, {dst_offset, src_offset}, .devices = {to, from}}, count, objects);
  return 0;
}

int omp_target_memcpy_rect_async(char *dst, const char *src, size_t size, int rank, const size_t *a,
                                 const size_t *b, const size_t *c, const size_t *d, const size_t *e, int to,
                                 int from, int count, const depend *objects)
{
  if (!dst && !src)
    return omp_target_memcpy_rect(dst, src, size, rank, a, b, c, d, e, to, from);
  add((struct task){RECT, dst, src, size, {0}, {a, b, c, d, e}, rank, {to, from}}, count, objects);
  return 0;
}

void *omp_target_memset_async(void *ptr, int value, size_t size, int device, int count, const depend *objects)
{
  add((struct task){SET, ptr, .size = size, .number = value, .devices = {device}}, count, objects);
  return ptr;
}
