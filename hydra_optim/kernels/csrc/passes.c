/* The passes of reference.py, for the CPU.

   Tensors are cut into chunks, which threads take as they come, and chunks into blocks. Every sum
   has a fixed order and no multiply is fused with an add, so a result depends neither on the number
   of threads nor on the instructions that are used. */

#include <stdlib.h>

#include "block.h"

#define LANES 32

/* The job's numbers, with those that differ from row to row. Passed by value, so that the compiler
   knows that no store to a tensor changes them. */
typedef struct {
    float lr, grad_scale, l2, decay, keep, eps;
    float beta1, grad_weight, beta2, square_weight;
    float unbias1, unbias2; /* 1 / (1 - beta1^step) and 1 / sqrt(1 - beta2^step) */
    float factor, alpha, average_weight;
    int first_step, nesterov, normalize_first;
} Formula;

/* Running sums, side by side as a vector holds them. */
typedef struct {
    double lanes[LANES];
} Sum;

static inline void add_squares(Sum *sum, const float *values, int count) {
    float lanes[LANES] = {0};
    int start = 0;
    for (; start + LANES <= count; start += LANES)
        for (int i = 0; i < LANES; i++) lanes[i] += values[start + i] * values[start + i];
    for (int i = 0; i < LANES; i++) sum->lanes[i] += lanes[i];
    for (; start < count; start++) sum->lanes[0] += values[start] * values[start];
}

static inline double total(const Sum *sum) {
    double result = 0;
    for (int i = 0; i < LANES; i++) result += sum->lanes[i];
    return result;
}

/* The larger, or NaN if either is. */
#define LARGER(a, b) ((a) > (b) || (a) != (a) ? (a) : (b))

/* Kept in the first lane. Magnitudes have the order of their bits, with NaN on top. */
static inline void keep_largest(Sum *sum, const float *values, int count) {
    int32_t most = bits_of(sum->lanes[0]);
    for (int i = 0; i < count; i++) {
        int32_t size = bits_of(values[i]) & 0x7FFFFFFF;
        most = size > most ? size : most;
    }
    sum->lanes[0] = from_bits(most);
}

/* As torch's: exact at both ends. */
static inline float lerp(float from, float to, float weight) {
    return weight < 0.5f ? from + weight * (to - from) : to - (1 - weight) * (to - from);
}

/* With no decay, an infinite weight must not make a NaN. */
static inline float with_decay(float value, float param, float decay) {
    return decay != 0 ? value + decay * param : value;
}

static inline void adam_moments(Formula f, float grad, float param, float *moment, float *square) {
    grad = with_decay(grad * f.grad_scale, param, f.l2);
    *moment = f.beta1 * *moment + f.grad_weight * grad;
    *square = f.beta2 * *square + f.square_weight * grad * grad;
}

static inline float adam_direction(Formula f, float moment, float square) {
    return moment * f.unbias1 / (sqrtf(square) * f.unbias2 + f.eps);
}

static inline float lamb_update(Formula f, float param, float moment, float square) {
    return with_decay(adam_direction(f, moment, square), param, f.decay);
}

static inline void adam(Block *block, Formula f) {
    float *param = block->values[PARAM], *grad = block->values[GRAD];
    float *moment = block->values[MOMENT], *square = block->values[SQUARE];
    if (has(block, MAX_SQUARE)) {
        float *most = block->values[MAX_SQUARE];
        FOR_EACH(i, block->count) {
            adam_moments(f, grad[i], param[i], &moment[i], &square[i]);
            most[i] = LARGER(most[i], square[i]);
            param[i] = f.keep * param[i] - f.lr * adam_direction(f, moment[i], most[i]);
        }
    } else {
        FOR_EACH(i, block->count) {
            adam_moments(f, grad[i], param[i], &moment[i], &square[i]);
            param[i] = f.keep * param[i] - f.lr * adam_direction(f, moment[i], square[i]);
        }
    }
}

static inline void sgd(Block *block, Formula f) {
    float *param = block->values[PARAM], *grad = block->values[GRAD];
    if (has(block, MOMENT)) {
        float *moment = block->values[MOMENT];
        FOR_EACH(i, block->count) {
            float latest = with_decay(grad[i] * f.grad_scale, param[i], f.l2);
            float blended = f.beta1 * moment[i] + f.grad_weight * latest;
            moment[i] = f.first_step ? latest : blended;
            param[i] -= f.lr * (f.nesterov ? latest + f.beta1 * moment[i] : moment[i]);
        }
    } else {
        FOR_EACH(i, block->count)
            param[i] -= f.lr * with_decay(grad[i] * f.grad_scale, param[i], f.l2);
    }
}

static inline void lamb_moments(Block *block, Formula f) {
    float *param = block->values[PARAM], *grad = block->values[GRAD];
    float *moment = block->values[MOMENT], *square = block->values[SQUARE];
    FOR_EACH(i, block->count) adam_moments(f, grad[i], param[i], &moment[i], &square[i]);
}

/* From the moments as they were rounded, which is how the second pass will find them. */
static inline void lamb_norms(Block *block, Formula f, Sum sums[2]) {
    for (Column column = MOMENT; column <= SQUARE; column++) load(block, column);
    float *param = block->values[PARAM], update[BLOCK];
    float *moment = block->values[MOMENT], *square = block->values[SQUARE];
    FOR_EACH(i, block->count) update[i] = lamb_update(f, param[i], moment[i], square[i]);
    add_squares(&sums[0], param, block->count);
    add_squares(&sums[1], update, block->count);
}

static inline void lamb_weights(Block *block, Formula f) {
    float *param = block->values[PARAM], rate = f.lr * f.factor;
    float *moment = block->values[MOMENT], *square = block->values[SQUARE];
    FOR_EACH(i, block->count) param[i] -= rate * lamb_update(f, param[i], moment[i], square[i]);
}

static inline void novograd(Block *block, Formula f) {
    float *param = block->values[PARAM], *grad = block->values[GRAD];
    float *moment = block->values[MOMENT];
    float scale = f.normalize_first ? f.factor : 1;
    float rate = f.lr * f.unbias1 * (f.normalize_first ? 1 : f.factor);
    FOR_EACH(i, block->count) {
        float latest = with_decay(grad[i] * f.grad_scale * scale, param[i], f.l2);
        moment[i] = f.beta1 * moment[i] + f.grad_weight * latest;
        param[i] = f.keep * param[i] - rate * moment[i];
    }
}

/* Sync with Lookahead's slow weights, store the weights, and average what was stored. */
static inline void finish(Block *block, Formula f, int updated) {
    float *param = block->values[PARAM];
    if (has(block, SLOW)) {
        float *slow = block->values[SLOW];
        FOR_EACH(i, block->count) param[i] = lerp(slow[i], param[i], f.alpha);
    }
    if (updated || has(block, SLOW)) store(block, PARAM);
    if (has(block, SLOW)) copy(block, SLOW, PARAM);
    if (has(block, AVERAGE)) {
        float *average = block->values[AVERAGE];
        load(block, PARAM);
        FOR_EACH(i, block->count) average[i] = lerp(average[i], param[i], f.average_weight);
    }
}

static inline void run_block(Block *block, Formula f, Sum sums[2]) {
    Pass kind = block->job->kind;
    for (Column column = 0; column < COLUMNS; column++) {
        int unread = kind == LAMB_MOMENTS ? column >= SLOW : kind == LAMB_WEIGHTS && column == GRAD;
        if (unread || !has(block, column)) continue;
        prefetch(block, column);
        load(block, column);
    }
    if (block->job->stochastic) draw_words(block);

    switch (kind) {
    case NORM: add_squares(&sums[0], block->values[PARAM], block->count); return;
    case MAX_NORM: keep_largest(&sums[0], block->values[PARAM], block->count); return;
    case LAMB_MOMENTS: lamb_moments(block, f); break;
    case LAMB_WEIGHTS: lamb_weights(block, f); break;
    case ADAM: adam(block, f); break;
    case SGD: sgd(block, f); break;
    case NOVOGRAD: novograd(block, f); break;
    case FINISH: break;
    }

    if (kind != LAMB_WEIGHTS)
        for (Column column = MOMENT; column <= MAX_SQUARE; column++) store(block, column);
    if (kind == LAMB_MOMENTS) lamb_norms(block, f, sums);
    else finish(block, f, kind != FINISH);
}

static inline Formula formula_of(const Job *job, int64_t row) {
    double step = job->steps ? job->steps[row] : INFINITY;
    return (Formula){
        .lr = job->lr, .grad_scale = job->grad_scale, .eps = job->eps,
        .l2 = job->l2, .decay = job->decay, .keep = job->keep,
        .beta1 = job->beta1, .grad_weight = job->grad_weight,
        .beta2 = job->beta2, .square_weight = job->square_weight,
        .unbias1 = 1 / -expm1(step * job->log_beta1),
        .unbias2 = 1 / sqrt(-expm1(step * job->log_beta2)),
        .factor = job->factors ? job->factors[row] : 1,
        .alpha = job->alpha, .average_weight = job->average_weight,
        .first_step = step == 1,
        .nesterov = job->nesterov, .normalize_first = job->normalize_first,
    };
}

/* The last row that starts at or before this chunk. */
static inline int64_t row_of(const Job *job, int64_t chunk) {
    int64_t low = 0, high = job->row_count;
    while (high - low > 1) {
        int64_t middle = (low + high) / 2;
        if (job->rows[middle].first_chunk <= chunk) low = middle;
        else high = middle;
    }
    return low;
}

/* `results` gets the chunk's sums of squares, or its largest magnitude. */
static inline void run_chunk(const Job *job, int64_t chunk, double results[2]) {
    int64_t index = row_of(job, chunk);
    const Row *row = &job->rows[index];
    const Formula f = formula_of(job, index);
    int64_t start = (chunk - row->first_chunk) * job->chunk_size;
    int64_t end = start + job->chunk_size < row->size ? start + job->chunk_size : row->size;
    Sum sums[2] = {0};

    Block block;
    block.job = job;
    block.row = row;
    for (block.start = start; block.start < end; block.start += BLOCK) {
        block.count = end - block.start < BLOCK ? end - block.start : BLOCK;
        run_block(&block, f, sums);
    }
    results[0] = total(&sums[0]);
    results[1] = total(&sums[1]);
}

/* All of the above is compiled once for each set of instructions. */
#define VERSION(name, ...) \
    __attribute__((flatten, ##__VA_ARGS__)) \
    static void name(const Job *job, int64_t chunk, double results[2]) { \
        run_chunk(job, chunk, results); \
    }

typedef void Version(const Job *job, int64_t chunk, double results[2]);

VERSION(baseline)
#ifdef __x86_64__
VERSION(avx2, target("avx2"))
VERSION(avx512, target("avx512f,avx512bw,avx512dq,avx512vl"))
static Version *const versions[] = {[BASELINE] = baseline, [AVX2] = avx2, [AVX512] = avx512};
#else
static Version *const versions[] = {baseline, baseline, baseline};
#endif

static void gather_norms(const Job *job, double (*results)[2], int which) {
    for (int64_t row = 0; row < job->row_count; row++) {
        int64_t end = row + 1 < job->row_count ? job->rows[row + 1].first_chunk : job->chunk_count;
        double all = 0;
        for (int64_t chunk = job->rows[row].first_chunk; chunk < end; chunk++) {
            double one = results[chunk][which];
            all = job->kind == MAX_NORM ? LARGER(all, one) : all + one;
        }
        job->norms[which * job->row_count + row] = job->kind == MAX_NORM ? all : sqrt(all);
    }
}

/* Returns 0, with nothing changed, if memory ran out. */
int run(const Job *job) {
    double (*results)[2] = malloc((job->chunk_count + 1) * sizeof *results);
    if (!results) return 0;
    Version *version = versions[job->instructions];
    /* Passes that follow each other go opposite ways, so each starts on what is still cached. */
    int backwards = job->kind == NORM || job->kind == MAX_NORM || job->kind == LAMB_WEIGHTS;

#pragma omp parallel for schedule(dynamic) num_threads(job->threads) if (job->chunk_count > 1)
    for (int64_t turn = 0; turn < job->chunk_count; turn++) {
        int64_t chunk = backwards ? job->chunk_count - 1 - turn : turn;
        version(job, chunk, results[chunk]);
    }

    if (job->kind <= LAMB_MOMENTS) gather_norms(job, results, 0);
    if (job->kind == LAMB_MOMENTS) gather_norms(job, results, 1);
    free(results);
    return 1;
}

/* Lets Python refuse a library that was built before the source last changed. */
uint32_t source_digest(void) { return SOURCE_DIGEST; }

int has_openmp(void) {
#ifdef _OPENMP
    return 1;
#else
    return 0;
#endif
}
