/* Makes a pass out of a function: its loops, for each set of instructions, and the symbol
   `<function>_pass`, by which cpu.py finds it. */
#pragma once

#include "formula.h"
#include "sums.h"

typedef void Loop(Block *block, const Formula *f, Sum sums[2]);

struct Pass {
    Loop *loops[INSTRUCTION_SETS];
    Columns reads, writes; /* Those of them that the job has. */
    int norm_count;        /* For each row. A pass with none ends with Lookahead and the average. */
    int backwards;         /* To start on what the pass before it left in the cache. */
};

#define VERSION(name, function, ...) \
    __attribute__((flatten, ##__VA_ARGS__)) \
    static void name(Block *block, const Formula *f, Sum sums[2]) { function(block, *f, sums); }

/* Compiles a function of a block once for each set of instructions. `VERSIONS_OF` lists them. */
#ifdef __x86_64__
#define VERSIONS(function) \
    VERSION(function##_baseline, function) \
    VERSION(function##_avx2, function, target("avx2")) \
    VERSION(function##_avx512, function, target("avx512f,avx512bw,avx512dq,avx512vl"))
#define VERSIONS_OF(function) {function##_baseline, function##_avx2, function##_avx512}
#else
#define VERSIONS(function) VERSION(function##_baseline, function)
#define VERSIONS_OF(function) {function##_baseline, function##_baseline, function##_baseline}
#endif

/* A pass from `void name(Block *, Formula, Sum[2])`. The other arguments are fields of `Pass`. */
#define BLOCKWISE(name, ...) \
    VERSIONS(name) \
    const Pass name##_pass = {VERSIONS_OF(name), __VA_ARGS__}

/* One weight and what belongs to it. A column that is not in `columns` reads as 0. */
typedef struct {
    float param, grad, moment, square, max_square;
    Columns columns;
} Element;

/* Passed by value, as `Formula` is. */
typedef struct {
    float *param, *grad, *moment, *square, *max_square, *slow, *average, *master;
    const uint16_t *bf16_param, *bf16_grad; /* Beside masters, in place of the first two. */
} Arrays;

static inline Arrays arrays_of(const Block *block) {
    float *const *values = block->values;
    return (Arrays){
        .param = values[PARAM], .grad = values[GRAD], .moment = values[MOMENT],
        .square = values[SQUARE], .max_square = values[MAX_SQUARE],
        .slow = values[SLOW], .average = values[AVERAGE], .master = values[MASTER],
        .bf16_param = (uint16_t *)values[PARAM], .bf16_grad = (uint16_t *)values[GRAD],
    };
}

static inline Element read_element(Arrays a, int i, Columns columns) {
    int masters = columns & SET(MASTER);
    Element e = {.columns = columns};
    e.param = masters ? master_of_bf16(a.master[i], from_bf16(a.bf16_param[i])) : a.param[i];
    if (columns & SET(GRAD)) e.grad = masters ? from_bf16(a.bf16_grad[i]) : a.grad[i];
    if (columns & SET(MOMENT)) e.moment = a.moment[i];
    if (columns & SET(SQUARE)) e.square = a.square[i];
    if (columns & SET(MAX_SQUARE)) e.max_square = a.max_square[i];
    return e;
}

static inline void write_element(Arrays a, int i, Element e, Formula f, Columns columns) {
    if (columns & SET(MOMENT)) a.moment[i] = e.moment;
    if (columns & SET(SQUARE)) a.square[i] = e.square;
    if (columns & SET(MAX_SQUARE)) a.max_square[i] = e.max_square;
    if (columns & SET(SLOW)) a.slow[i] = e.param = lerp(a.slow[i], e.param, f.alpha);
    if (columns & SET(AVERAGE)) a.average[i] = lerp(a.average[i], e.param, f.average_weight);
    if (columns & SET(MASTER)) a.master[i] = e.param; /* run.c rounds the weights from these. */
    else if (columns & (SET(PARAM) | SET(SLOW))) a.param[i] = e.param;
}

/* With constant columns, each call becomes a loop with no tests in it. */
#define FUSING(loop, more, fused) \
    case fused: loop(arrays_of(block), block->count, f, (more) | (fused)); break;
#define EACH_FUSION(loop, more) \
    switch (block->fused) { \
        FUSING(loop, more, 0) \
        FUSING(loop, more, SET(SLOW)) \
        FUSING(loop, more, SET(AVERAGE)) \
        FUSING(loop, more, SET(SLOW) | SET(AVERAGE)) \
        FUSING(loop, more, SET(MASTER)) \
        FUSING(loop, more, SET(MASTER) | SET(SLOW)) \
        FUSING(loop, more, SET(MASTER) | SET(AVERAGE)) \
        FUSING(loop, more, SET(MASTER) | SET(SLOW) | SET(AVERAGE)) \
    }

/* A pass from `Element name(Element, Formula)`. It reads the weights and `read`, and writes
   `written`. A job may also have the `optional` state, which is then read and written. */
#define UPDATE(name, read, written, optional, ...) \
    static inline void name##_one(Arrays a, int i, Formula f, Columns more) { \
        write_element(a, i, name(read_element(a, i, (read) | more), f), f, (written) | more); \
    } \
    static inline void name##_loop(Arrays a, int count, Formula f, Columns more) { \
        FOR_EACH(i, count) name##_one(a, i, f, more); \
    } \
    static inline void name##_block(Block *block, Formula f, Sum sums[2]) { \
        if (block->present & (optional)) EACH_FUSION(name##_loop, optional) \
        else EACH_FUSION(name##_loop, 0) \
    } \
    VERSIONS(name##_block) \
    const Pass name##_pass = { \
        VERSIONS_OF(name##_block), \
        .reads = SET(PARAM) | (read) | (optional), .writes = (written) | (optional), __VA_ARGS__ \
    }

/* The usual update: from the gradient, it changes the weights and its state. */
#define ELEMENTWISE(name, state, optional) \
    UPDATE(name, SET(GRAD) | (state), SET(PARAM) | (state), optional)
