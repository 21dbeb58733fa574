/* Runs a pass over a job.

   Tensors are cut into chunks, which threads take as they come, and chunks into blocks. Every sum
   has a fixed order and no multiply is fused with an add, so a result depends neither on the number
   of threads nor on the instructions that are used. */

#include <stdlib.h>

#include "loops.h"
#include "pairs.h"

extern const Pass adam_pass, norm_pass, max_norm_pass;

static inline void average(Block *block, Formula f) {
    Column exact = has(block, MASTER) ? MASTER : PARAM;
    load(block, exact);
    float *stored = block->values[exact], *average = memory(block, AVERAGE);
    FOR_EACH(i, block->count) average[i] = lerp(average[i], stored[i], f.average_weight);
}

/* Sync with Lookahead's slow weights, store the weights, and average what was stored. */
static inline void finish(Block *block, Formula f, int updated) {
    float *param = block->values[PARAM];
    if (has(block, SLOW)) {
        load(block, SLOW);
        float *slow = block->values[SLOW];
        FOR_EACH(i, block->count) param[i] = lerp(slow[i], param[i], f.alpha);
    }
    if (updated || has(block, SLOW)) store(block, PARAM);
    if (has(block, MASTER)) memcpy(memory(block, MASTER), param, block->count * sizeof *param);
    if (has(block, SLOW)) copy(block, SLOW, has(block, MASTER) ? MASTER : PARAM);
    if (has(block, AVERAGE)) average(block, f);
}

/* For any formats: widen each column, make the pass, and round each column. */
static inline void run_block(Block *block, const Formula *f, Sum sums[2]) {
    const Pass *pass = block->job->pass;
    for (Columns left = block->present & pass->reads; left; left &= left - 1)
        load(block, __builtin_ctz(left));
    if (has(block, MASTER)) load_masters(block);
    pass->loops[block->job->instructions](block, f, sums);
    for (Column column = MOMENT; column <= MAX_SQUARE; column++)
        if (pass->writes & SET(column)) store(block, column);
    if (!pass->norm_count) finish(block, *f, pass->writes & SET(PARAM));
}

/* In fp32, and in bf16 with masters, memory is the limit. It is fastest when one loop asks for
   every column. */
static inline int suits_one_loop(const Job *job) {
    for (Column column = 0; column < COLUMNS; column++) {
        int narrow = job->formats[MASTER] != ABSENT && (column == PARAM || column == GRAD);
        int format = job->formats[column];
        if (format != ABSENT && format != (narrow ? BF16 : FP32)) return 0;
    }
    return !job->pass->norm_count;
}

static inline void run_in_one_loop(Block *block, const Formula *f, Sum sums[2]) {
    const Pass *pass = block->job->pass;
    for (Column column = 0; column < COLUMNS; column++)
        if (has(block, column)) block->values[column] = memory(block, column);
    pass->loops[block->job->instructions](block, f, sums);
    if (has(block, MASTER) && (pass->writes & SET(PARAM) || has(block, SLOW))) {
        /* All is in the cache by now, and the loop above has no registers to spare for this. */
        const float *masters = block->values[MASTER];
        uint16_t *weights = memory(block, PARAM);
        FOR_EACH(i, block->count) weights[i] = nearest_bf16(masters[i]);
    }
}

/* Takes a block that stands at the start of a chunk to its end. */
static inline void walk(Block *block, const Formula f, Sum sums[2]) {
    const Job *job = block->job;
    const Formula shared = f; /* A copy, so that `f` can stay in registers. */
    int64_t start = block->start, size = block->row->size;
    int64_t end = start + job->chunk_size < size ? start + job->chunk_size : size;
    if (job->pass == &norm_pass && job->formats[PARAM] == FP32)
        start += add_squares_in_parts(&sums[0], memory(block, PARAM), end - start);

    int in_one_loop = suits_one_loop(job);
    int in_pairs = job->pass == &adam_pass && suits_pairs(job, f);
    block->fused = in_one_loop ? block->present & (SET(SLOW) | SET(AVERAGE) | SET(MASTER)) : 0;
    for (; start < end; start += block->count) {
        move_to(block, start, end);
        if (in_one_loop) {
            run_in_one_loop(block, &shared, sums);
        } else if (in_pairs && block->count % 2 == 0) {
            adamw_in_pairs(block, f);
            if (has(block, AVERAGE)) average(block, f);
        } else {
            run_block(block, &shared, sums);
        }
    }
}
VERSIONS(walk)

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
static void run_chunk(const Job *job, int64_t chunk, double results[2]) {
    static Loop *const walks[] = VERSIONS_OF(walk);
    int64_t index = row_of(job, chunk);
    const Formula f = formula_of(job, index);
    Sum sums[2] = {0};

    Block block; /* No initializer, which would clear its buffers too. */
    block.job = job;
    block.row = &job->rows[index];
    block.start = (chunk - block.row->first_chunk) * job->chunk_size;
    block.present = 0;
    for (Column column = 0; column < COLUMNS; column++) {
        block.values[column] = NULL;
        if (job->formats[column] != ABSENT) block.present |= SET(column);
    }
    walks[job->instructions](&block, &f, sums);
    for (int which = 0; which < job->pass->norm_count; which++)
        results[which] = total(&sums[which]);
}

static void gather_norms(const Job *job, double (*results)[2], int which) {
    int largest = job->pass == &max_norm_pass;
    for (int64_t row = 0; row < job->row_count; row++) {
        int64_t end = row + 1 < job->row_count ? job->rows[row + 1].first_chunk : job->chunk_count;
        double all = 0;
        for (int64_t chunk = job->rows[row].first_chunk; chunk < end; chunk++) {
            double one = results[chunk][which];
            all = largest ? LARGER(all, one) : all + one;
        }
        job->norms[which * job->row_count + row] = largest ? all : sqrt(all);
    }
}

/* Returns 0, with nothing changed, if memory ran out. */
int run(const Job *job) {
    double (*results)[2] = malloc((job->chunk_count + 1) * sizeof *results);
    if (!results) return 0;

#pragma omp parallel for schedule(dynamic) num_threads(job->threads) if (job->chunk_count > 1)
    for (int64_t turn = 0; turn < job->chunk_count; turn++) {
        int64_t chunk = job->pass->backwards ? job->chunk_count - 1 - turn : turn;
        run_chunk(job, chunk, results[chunk]);
    }

    for (int which = 0; which < job->pass->norm_count; which++) gather_norms(job, results, which);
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
