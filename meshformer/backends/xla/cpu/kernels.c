// Decoding's two kernels, as handlers of XLA's foreign function interface. `ops/cpu_kernels.py`
// makes their operands, and `library.py` compiles this file for the user's CPU.
#include <math.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "products.h"
#include "xla/ffi/api/c_api.h"

// Below this many multiplications, waking another thread costs more than it saves.
#define LEAST_SHARED_WORK 50000
// The most rows of x in one task of a product, the most queries in one task of attention, and the
// number of keys that attention handles at a time.
#define ROWS 80
#define QUERIES 15
#define KEYS 256

static int threads = 1;

void meshformer_set_threads(int count) { threads = count; }

// Tasks are shared between the calling thread and helpers from XLA's pool.

typedef void Task(const void *call, int64_t index);
typedef struct {
  Task *task;
  const void *call;
  int64_t count;
  atomic_llong next, done, holders;
} Job;

static void work_on(Job *job) {
  for (int64_t index; (index = job->next++) < job->count; job->done++) job->task(job->call, index);
}

// A helper may start after the call has returned, so the last thread to finish frees the job.
static void release(Job *job) {
  if (--job->holders == 0) free(job);
}

static void help(void *job) { work_on(job), release(job); }

static void run_tasks(XLA_FFI_CallFrame *frame, Task *task, const void *call, int64_t count,
                      int64_t work) {
  int64_t helpers = MIN(MIN(threads, count) - 1, work / LEAST_SHARED_WORK);
  Job *job = helpers > 0 ? malloc(sizeof *job) : NULL;
  if (!job) {
    for (int64_t index = 0; index < count; index++) task(call, index);
    return;
  }
  *job = (Job){task, call, count, 0, 0, 1 + helpers};
  XLA_FFI_ThreadPool_Schedule_Args schedule = {
      XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, NULL, frame->ctx, help, job};
  while (helpers--) {
    XLA_FFI_Error_Destroy_Args failure = {XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, NULL,
                                          frame->api->XLA_FFI_ThreadPool_Schedule(&schedule)};
    if (failure.error) frame->api->XLA_FFI_Error_Destroy(&failure), release(job);
  }
  work_on(job);
  while (job->done < count) sched_yield();
  release(job);
}

// XLA first calls a handler only to ask for the version of its interface.
static int answers_version(XLA_FFI_CallFrame *frame) {
  if (!frame->extension_start || frame->extension_start->type != XLA_FFI_Extension_Metadata)
    return 0;
  XLA_FFI_Metadata *metadata = ((XLA_FFI_Metadata_Extension *)frame->extension_start)->metadata;
  metadata->api_version = (struct XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, NULL,
                                                       XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
  metadata->traits = 0;
  return 1;
}

static int64_t parts(int64_t size, int64_t each) { return (size + each - 1) / each; }

// Multiplies x [rows, depth] by a weight [groups, depth, width], which gives [rows, groups *
// width]. If the weight is transposed, x is [rows, groups * depth], the weight is [groups, width,
// depth], and the result is [rows, width].

typedef struct {
  Matrix w;
  int64_t groups, depth, width, is_transposed;
  // The active rows: their number, a dense copy of their inputs, and their indices in y.
  int64_t count;
  const float *x;
  const int32_t *places;
  float *y;
  // The number of columns in one task, and the number of tasks across one group.
  int64_t columns, strips;
} Product;

static void product_task(const void *call, int64_t index) {
  const Product *p = call;
  int64_t summed = p->is_transposed ? p->groups : 1, apart = p->groups / summed;
  int64_t first = index % p->strips * p->columns, width = MIN(p->columns, p->width - first);
  int64_t group = index / p->strips % apart, row = index / p->strips / apart * ROWS;
  int count = MIN(ROWS, p->count - row);
  const float *x[ROWS];
  float *y[ROWS];
  for (int r = 0; r < count; r++) {
    x[r] = p->x + (row + r) * summed * p->depth;
    y[r] = p->y + (p->places[row + r] * apart + group) * p->width + first;
    memset(y[r], 0, width * sizeof(float));
  }
  Matrix w = p->w;
  if (p->is_transposed) {
    w.data += first * w.stride;
    dot_product(count, x, y, w, p->groups, p->depth, width);
    return;
  }
  w.data += group * w.group_stride + first * bytes_of(w.type);
  add_product(count, x, y, w, p->depth, width);
  for (int r = 0; r < count && w.type != FLOAT32; r++) interleave(y[r], width);
}

// The operands are x, a flag for each active row, the array that holds the weight, and six
// settings. The product of the first two settings is the weight's offset in that array, in
// elements. The results are y and a scratch buffer.
XLA_FFI_Error *meshformer_product(XLA_FFI_CallFrame *frame) {
  if (answers_version(frame)) return NULL;
  XLA_FFI_Buffer **in = (XLA_FFI_Buffer **)frame->args.args;
  XLA_FFI_Buffer **out = (XLA_FFI_Buffer **)frame->rets.rets;
  const int32_t *is_there = in[1]->data, *settings = in[3]->data;
  int64_t rows = in[0]->dims[0], inputs = in[0]->dims[1], outputs = out[0]->dims[1];
  Type type = in[2]->dtype == XLA_FFI_DataType_F32    ? FLOAT32
              : in[2]->dtype == XLA_FFI_DataType_BF16 ? BFLOAT16
                                                      : FLOAT16;
  int64_t bytes = bytes_of(type), stride = settings[4] * bytes, is_transposed = settings[5];
  const char *data = (char *)in[2]->data + (int64_t)settings[0] * settings[1] * bytes;
  float *x = out[1]->data;
  int32_t *places = (int32_t *)(x + rows * inputs);
  Product p = {{type, data, stride, stride * settings[3]}, settings[2],
               settings[3 + is_transposed], settings[4 - is_transposed], is_transposed,
               0, x, places, out[0]->data};
  for (int64_t row = 0; row < rows; row++) {
    if (!is_there[row]) {
      memset(p.y + row * outputs, 0, outputs * sizeof(float));
      continue;
    }
    float *own = memcpy(x + p.count * inputs, (float *)in[0]->data + row * inputs, 4 * inputs);
    for (int64_t k = 0; k < inputs && is_transposed && type != FLOAT32; k += p.depth)
      deinterleave(own + k, p.depth);
    places[p.count++] = row;
  }
  // Long contiguous reads are fastest, so a weight's columns are split as little as possible.
  int64_t apart = is_transposed ? 1 : p.groups, wanted = parts(threads, apart);
  p.columns = is_transposed ? parts(p.width, 4 * threads * PAIR) * PAIR
                            : MIN(1024, parts(p.width, wanted * PAIR) * PAIR);
  p.strips = parts(p.width, p.columns);
  int64_t tasks = parts(p.count, ROWS) * apart * p.strips;
  run_tasks(frame, product_task, &p, tasks, p.count * inputs * outputs);
  return NULL;
}

// Causal attention of q [rows, heads, steps, d_kv] to a cache of [..., memory_heads, length, d_kv].

typedef struct {
  const float *q, *k, *v;
  // For each row of q, its row in the cache and the position of each of its steps.
  const int32_t *rows, *positions;
  float *y, *log_sums;
  int64_t heads, memory_heads, steps, length, d_kv, window, tiles;
} Attention;

// One step of an online softmax. It turns the scores in [first, last) into weights, and the others
// into zeros. It returns the factor that rescales the earlier keys' weights, since the largest
// score may have risen.
static float weigh(float *scores, int64_t size, int64_t first, int64_t last, float *largest,
                   float *sum) {
  float before = *largest;
  Floats sums = {0};
  size = parts(size, LANES) * LANES;
  for (int64_t i = 0; i < size; i++) scores[i] = i < first || i >= last ? -INFINITY : scores[i];
  for (int64_t i = 0; i < size; i++) *largest = MAX(*largest, scores[i]);
  for (Floats *x = (Floats *)scores; (float *)x < scores + size; x++)
    sums += *x = exponential(*x - *largest);
  float factor = expf(before - *largest);
  *sum = *sum * factor + total(sums);
  return factor;
}

static void attention_task(const void *call, int64_t index) {
  const Attention *a = call;
  int64_t tile = index % a->tiles, memory_head = index / a->tiles % a->memory_heads;
  int64_t row = index / a->tiles / a->memory_heads, group = a->heads / a->memory_heads;
  int64_t d_kv = a->d_kv, first[QUERIES], last[QUERIES], begin = a->length, end = 0;
  float space[QUERIES][KEYS], largest[QUERIES], sums[QUERIES];
  float *scores[QUERIES], *y[QUERIES], *log_sums[QUERIES];
  const float *q[QUERIES];
  int count = 0;
  for (int64_t i = tile * QUERIES; i < MIN((tile + 1) * QUERIES, group * a->steps); i++) {
    int64_t step = i / group, position = a->positions[row * a->steps + step];
    int64_t query = (row * a->heads + memory_head * group + i % group) * a->steps + step;
    y[count] = memset(a->y + query * d_kv, 0, d_kv * sizeof(float));
    // As in `ops/attention_kernel.py`, a query that sees no key gives zeros and this log sum.
    *(log_sums[count] = a->log_sums + query) = largest[count] = -1e29f;
    first[count] = a->window ? MAX(0, position + 1 - a->window) : 0;
    last[count] = MIN(position + 1, a->length);
    if (first[count] >= last[count]) continue;
    begin = MIN(begin, first[count]), end = MAX(end, last[count]);
    q[count] = a->q + query * d_kv, scores[count] = space[count], sums[count] = 0;
    count++;
  }
  // Blocks of keys begin at fixed positions, so that a query's result does not depend on the other
  // queries in its task.
  for (int64_t key = begin / KEYS * KEYS; count && key < end; key += KEYS) {
    int64_t size = MIN(KEYS, end - key);
    int64_t offset = ((a->rows[row] * a->memory_heads + memory_head) * a->length + key) * d_kv;
    Matrix k = {FLOAT32, (const char *)(a->k + offset), 4 * d_kv, 0}, v = k;
    v.data = (const char *)(a->v + offset);
    dot_product(count, q, scores, k, 1, d_kv, size);
    for (int r = 0; r < count; r++) {
      float factor = weigh(scores[r], size, first[r] - key, last[r] - key, largest + r, sums + r);
      for (int64_t i = 0; i < d_kv; i++) y[r][i] *= factor;
    }
    add_product(count, (const float *const *)scores, y, v, size, d_kv);
  }
  for (int r = 0; r < count; r++) {
    for (int64_t i = 0; i < d_kv; i++) y[r][i] /= sums[r];
    *log_sums[r] = largest[r] + logf(sums[r]);
  }
}

// The operands are q, k, v, the rows, the positions, and the window or 0. The results are y and the
// logsumexp of each query's scores.
XLA_FFI_Error *meshformer_attention(XLA_FFI_CallFrame *frame) {
  if (answers_version(frame)) return NULL;
  XLA_FFI_Buffer **in = (XLA_FFI_Buffer **)frame->args.args;
  XLA_FFI_Buffer **out = (XLA_FFI_Buffer **)frame->rets.rets;
  const int64_t *queries = in[0]->dims, *keys = in[1]->dims + in[1]->rank - 3;
  Attention a = {in[0]->data, in[1]->data, in[2]->data, in[3]->data, in[4]->data,
                 out[0]->data, out[1]->data, queries[1], keys[0], queries[2], keys[1], keys[2],
                 *(int32_t *)in[5]->data};
  a.tiles = parts(a.heads / a.memory_heads * a.steps, QUERIES);
  int64_t seen = 0;
  for (int64_t i = 0; i < queries[0] * a.steps; i++) seen += MAX(0, a.positions[i] + 1);
  int64_t tasks = queries[0] * a.memory_heads * a.tiles;
  run_tasks(frame, attention_task, &a, tasks, 2 * seen * a.heads * a.d_kv);
  return NULL;
}
