/* The passes of reference.py, for the CPU.

   Tensors are cut into chunks, which threads take as they come, and chunks into blocks. Every sum
   has a fixed order and no multiply is fused with an add, so a result depends neither on the number
   of threads nor on the instructions that are used. */

#include <stdlib.h>

#include "block.h"

#define LANES 32
#define PARTS 4

/* The job's numbers, with those that differ from row to row. Passed by value, so that the compiler
   knows that no store to a tensor changes them. */
typedef struct {
    float lr, grad_scale, l2, decay, keep, eps;
    float beta1, grad_weight, beta2, square_weight;
    float unbias; /* Both bias corrections, which spares a multiply. `eps` is scaled to match. */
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
        FOR_EACH(i, LANES) lanes[i] += values[start + i] * values[start + i];
    FOR_EACH(i, LANES) sum->lanes[i] += lanes[i];
    for (; start < count; start++) sum->lanes[0] += values[start] * values[start];
}

/* A core fetches several streams of memory faster than one, so read some parts side by side.
   Returns how many elements that took. */
static inline int64_t add_squares_in_parts(Sum *sum, const float *values, int64_t count) {
    int64_t part = count / (PARTS * BLOCK) * BLOCK;
    for (int64_t block = 0; block < part; block += BLOCK) {
        float lanes[LANES] = {0};
        for (int64_t start = block; start < block + BLOCK; start += LANES)
            for (const float *at = values + start; at < values + PARTS * part; at += part)
                FOR_EACH(i, LANES) lanes[i] += at[i] * at[i];
        FOR_EACH(i, LANES) sum->lanes[i] += lanes[i];
    }
    return PARTS * part;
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

/* Adam's direction is `unbias` times this. */
static inline float adam_ratio(Formula f, float moment, float square) {
    return moment / (sqrtf(square) + f.eps);
}

static inline float adam_step(Formula f, float param, float moment, float square) {
    return f.keep * param - f.lr * f.unbias * adam_ratio(f, moment, square);
}

static inline float lamb_update(Formula f, float param, float moment, float square) {
    return with_decay(f.unbias * adam_ratio(f, moment, square), param, f.decay);
}

static inline void adam(Block *block, Formula f) {
    float *param = block->values[PARAM], *grad = block->values[GRAD];
    float *moment = block->values[MOMENT], *square = block->values[SQUARE];
    if (has(block, MAX_SQUARE)) {
        float *most = block->values[MAX_SQUARE];
        FOR_EACH(i, block->count) {
            adam_moments(f, grad[i], param[i], &moment[i], &square[i]);
            most[i] = LARGER(most[i], square[i]);
            param[i] = adam_step(f, param[i], moment[i], most[i]);
        }
    } else {
        FOR_EACH(i, block->count) {
            adam_moments(f, grad[i], param[i], &moment[i], &square[i]);
            param[i] = adam_step(f, param[i], moment[i], square[i]);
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

static inline void lamb_moments(Block *block, Formula f, Sum sums[2]) {
    float *param = block->values[PARAM], *grad = block->values[GRAD], update[BLOCK];
    float *moment = block->values[MOMENT], *square = block->values[SQUARE];
    FOR_EACH(i, block->count) {
        adam_moments(f, grad[i], param[i], &moment[i], &square[i]);
        update[i] = lamb_update(f, param[i], moment[i], square[i]);
    }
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
    float rate = f.lr * f.unbias * (f.normalize_first ? 1 : f.factor);
    FOR_EACH(i, block->count) {
        float latest = with_decay(grad[i] * f.grad_scale * scale, param[i], f.l2);
        moment[i] = f.beta1 * moment[i] + f.grad_weight * latest;
        param[i] = f.keep * param[i] - rate * moment[i];
    }
}

static inline void average(Block *block, Formula f) {
    load(block, PARAM);
    float *stored = block->values[PARAM], *average = memory(block, AVERAGE);
    FOR_EACH(i, block->count) average[i] = lerp(average[i], stored[i], f.average_weight);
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
    if (has(block, AVERAGE)) average(block, f);
}

static inline void run_block(Block *block, Formula f, Sum sums[2]) {
    Pass kind = block->job->kind;
    for (Column column = 0; column < COLUMNS; column++) {
        int unread = kind == LAMB_MOMENTS ? column >= SLOW : kind == LAMB_WEIGHTS && column == GRAD;
        if (has(block, column) && !unread) load(block, column);
    }

    switch (kind) {
    case NORM: add_squares(&sums[0], block->values[PARAM], block->count); return;
    case MAX_NORM: keep_largest(&sums[0], block->values[PARAM], block->count); return;
    case LAMB_MOMENTS: lamb_moments(block, f, sums); break;
    case LAMB_WEIGHTS: lamb_weights(block, f); break;
    case ADAM: adam(block, f); break;
    case SGD: sgd(block, f); break;
    case NOVOGRAD: novograd(block, f); break;
    case FINISH: break;
    }

    if (kind != LAMB_WEIGHTS)
        for (Column column = MOMENT; column <= MAX_SQUARE; column++) store(block, column);
    if (kind != LAMB_MOMENTS) finish(block, f, kind != FINISH);
}

/* In fp32, memory is the limit, and it is fastest when one loop asks for every column. */
static inline int suits_one_loop(const Job *job) {
    for (Column column = 0; column < COLUMNS; column++)
        if (job->formats[column] != FP32 && job->formats[column] != ABSENT) return 0;
    return job->kind == ADAM && job->formats[MAX_SQUARE] == ABSENT;
}

static inline void adam_and_finish(Block *block, Formula f, int syncs, int averages) {
    float *param = memory(block, PARAM), *grad = memory(block, GRAD);
    float *moment = memory(block, MOMENT), *square = memory(block, SQUARE);
    float *slow = syncs ? memory(block, SLOW) : NULL;
    float *average = averages ? memory(block, AVERAGE) : NULL;
    FOR_EACH(i, block->count) {
        adam_moments(f, grad[i], param[i], &moment[i], &square[i]);
        float updated = adam_step(f, param[i], moment[i], square[i]);
        if (syncs) slow[i] = updated = lerp(slow[i], updated, f.alpha);
        if (averages) average[i] = lerp(average[i], updated, f.average_weight);
        param[i] = updated;
    }
}

/* With constant arguments, each call becomes a loop with no tests in it. */
static inline void adam_in_one_loop(Block *block, Formula f) {
    if (has(block, SLOW) && has(block, AVERAGE)) adam_and_finish(block, f, 1, 1);
    else if (has(block, SLOW)) adam_and_finish(block, f, 1, 0);
    else if (has(block, AVERAGE)) adam_and_finish(block, f, 0, 1);
    else adam_and_finish(block, f, 0, 0);
}

/* In bf16, arithmetic takes longer than memory does. So the commonest step has a loop of its own,
   which gives the same bits as `run_block`. It takes two neighbours as one 32-bit word, and needs
   no shuffles. A NaN made from bf16 has no low bits to carry, and so needs no test. */
typedef uint32_t __attribute__((aligned(2), may_alias)) Pair;

static inline int suits_pairs(const Job *job, Formula f) {
    const int32_t *formats = job->formats;
    return job->kind == ADAM && job->stochastic && f.l2 == 0 && !isnan(f.grad_scale)
        && formats[PARAM] == BF16 && formats[GRAD] == BF16
        && formats[MOMENT] == BF16 && formats[SQUARE] == BF16
        && formats[MAX_SQUARE] == ABSENT && formats[SLOW] == ABSENT
        && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__;
}

static inline float half_of(Pair pair, int second) {
    return from_bits(second ? pair & 0xFFFF0000u : pair << 16);
}

static inline Pair rounded_pair(const float values[2], const uint32_t words[2], Column column) {
    uint32_t first = bits_of(values[0]) + (words[0] * stream_of(column) >> 16);
    uint32_t second = bits_of(values[1]) + (words[1] * stream_of(column) >> 16);
    return first >> 16 | (second & 0xFFFF0000u);
}

/* Two loops, because in one the wait for a root and then a quotient leaves the core idle. */
static inline void adamw_in_pairs(Block *block, Formula f) {
    Pair *param = memory(block, PARAM), *grad = memory(block, GRAD);
    Pair *moment = memory(block, MOMENT), *square = memory(block, SQUARE);
    _Alignas(CACHE_LINE) float above[2][BLOCK / 2], below[2][BLOCK / 2];
    _Alignas(CACHE_LINE) uint32_t drawn[2][BLOCK / 2];
    uint32_t position = block->position, spacing = block->spacing;
    int count = block->count / 2;
    f.l2 = 0; /* As it was, but now the compiler knows. */
#pragma GCC ivdep
    for (int i = 0; i < count; i++, position += 2 * spacing) {
        float moments[2], squares[2];
        uint32_t words[2] = {word_of(position), word_of(position + spacing)};
        for (int half = 0; half < 2; half++) {
            moments[half] = half_of(moment[i], half), squares[half] = half_of(square[i], half);
            adam_moments(f, half_of(grad[i], half), 0, &moments[half], &squares[half]);
            above[half][i] = moments[half], below[half][i] = sqrtf(squares[half]);
            drawn[half][i] = words[half];
        }
        moment[i] = rounded_pair(moments, words, MOMENT);
        square[i] = rounded_pair(squares, words, SQUARE);
    }
#pragma GCC ivdep
    for (int i = 0; i < count; i++) {
        float params[2];
        uint32_t words[2] = {drawn[0][i], drawn[1][i]};
        for (int half = 0; half < 2; half++) {
            float ratio = above[half][i] / (below[half][i] + f.eps);
            params[half] = f.keep * half_of(param[i], half) - f.lr * f.unbias * ratio;
        }
        param[i] = rounded_pair(params, words, PARAM);
    }
    if (has(block, AVERAGE)) average(block, f);
}

static inline Formula formula_of(const Job *job, int64_t row) {
    double step = job->steps ? job->steps[row] : INFINITY;
    double bias1 = -expm1(step * job->log_beta1);
    double root_bias2 = job->formats[SQUARE] == ABSENT ? 1 : sqrt(-expm1(step * job->log_beta2));
    const Row *own = &job->rows[row];
    return (Formula){
        .lr = own->lr, .l2 = own->l2, .decay = own->decay, .keep = 1 - own->lr * own->decay,
        .grad_scale = job->grad_scale, .eps = job->eps * root_bias2,
        .beta1 = job->beta1, .grad_weight = job->grad_weight,
        .beta2 = job->beta2, .square_weight = job->square_weight,
        .unbias = root_bias2 / bias1,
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
    if (job->kind == NORM && job->formats[PARAM] == FP32) {
        const float *values = (const float *)(intptr_t)row->address[PARAM];
        start += add_squares_in_parts(&sums[0], values + start, end - start);
    }
    int in_one_loop = suits_one_loop(job), in_pairs = suits_pairs(job, f);
    for (; start < end; start += block.count) {
        move_to(&block, start, end);
        if (in_one_loop) adam_in_one_loop(&block, f);
        else if (in_pairs && block.count % 2 == 0) adamw_in_pairs(&block, f);
        else run_block(&block, f, sums);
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
