/* A few elements of one row, read as fp32 and written back with rounding. See rounding.py. */
#pragma once

#include <math.h>
#include <string.h>

#include "job.h"

#define BLOCK 512 /* So few that every loop after the first finds them in the nearest cache. */
#define CACHE_LINE 64
#define GOLDEN 0x9E3779B9u
#define MULTIPLIER 0x915F77F5u
#define SMALLEST_NORMAL_FP16 0x1p-14f
#define FP16_REBIAS ((127u - 15u) << 23)

/* The iterations are independent, which lets the compiler use vectors without checking. */
#define FOR_EACH(i, count) _Pragma("omp simd") for (int i = 0; i < (count); i++)

/* A set of columns. */
typedef unsigned Columns;
#define SET(column) (1u << (column))

typedef struct {
    _Alignas(CACHE_LINE) float widened[COLUMNS][BLOCK];
    float *values[COLUMNS]; /* To be changed in place. In fp32 they are the tensor's very memory. */
    const Job *job;
    const Row *row;
    Columns present; /* Those that the job has. */
    Columns fused;   /* Those that the loop of an update moves along with the weights. */
    int64_t start;
    int count;
    uint32_t position, spacing; /* The first counter and the gap to the next, times GOLDEN. */
} Block;

static inline uint32_t bits_of(float value) {
    union { float value; uint32_t bits; } both = {.value = value};
    return both.bits;
}

static inline float from_bits(uint32_t bits) {
    union { float value; uint32_t bits; } both = {.bits = bits};
    return both.value;
}

static inline float from_bf16(uint16_t half) { return from_bits((uint32_t)half << 16); }

static inline float from_fp16(uint16_t half) {
    uint32_t size = half & 0x7FFFu, sign = (uint32_t)(half & 0x8000u) << 16;
    uint32_t normal = (size << 13) + (size >= 0x7C00u ? 2 * FP16_REBIAS : FP16_REBIAS);
    uint32_t subnormal = bits_of((float)(int32_t)size * 0x1p-24f);
    return from_bits(sign | (size < 0x400u ? subnormal : normal));
}

/* `carry` is added to the 16 bits that are dropped. */
static inline uint16_t to_bf16(float value, uint32_t carry) {
    return (value != value ? 0x7FC00000u : bits_of(value) + carry) >> 16;
}

static inline uint16_t nearest_bf16(float value) {
    return to_bf16(value, 0x7FFFu + (bits_of(value) >> 16 & 1));
}

/* `carry` is added to the 13 bits that are dropped. Below its normal numbers, fp16 has the
   spacing that it has just above them, so such values are rounded there. */
static inline uint16_t to_fp16(float value, uint32_t carry) {
    float size = fabsf(value);
    int subnormal = size < SMALLEST_NORMAL_FP16;
    uint32_t bits = bits_of(size + (subnormal ? SMALLEST_NORMAL_FP16 : 0.0f));
    uint32_t half = ((bits + carry - FP16_REBIAS) >> 13) - (subnormal ? 0x400u : 0);
    half = half < 0x7C00u ? half : 0x7C00u;
    return (value != value ? 0x7E00u : half) | (bits_of(value) >> 16 & 0x8000u);
}

static inline uint16_t nearest_fp16(float value) {
    float size = fabsf(value);
    float subnormal = (size + 0.5f) - 0.5f; /* At 0.5, fp32 has the spacing of fp16's subnormals. */
    value = size < SMALLEST_NORMAL_FP16 ? copysignf(subnormal, value) : value;
    return to_fp16(value, 0xFFFu + (bits_of(value) >> 13 & 1));
}

static inline uint32_t word_of(uint32_t position) { return position ^ position >> 15; }

static inline uint32_t stream_of(Column column) {
    uint32_t stream = MULTIPLIER;
    for (int power = 0; power < (int)column; power++) stream *= MULTIPLIER;
    return stream;
}

/* Move to the next elements before `end`. Their indices in row-major order must be evenly spaced,
   so in channels_last a block ends with its pixel. */
static inline void move_to(Block *block, int64_t start, int64_t end) {
    const Row *row = block->row;
    int64_t index = start, count = end - start < BLOCK ? end - start : BLOCK;
    if (block->job->stochastic && row->places != 1) {
        int64_t pixel = start / row->channels, channel = start % row->channels;
        int64_t image = pixel / row->places, place = pixel % row->places;
        index = (image * row->channels + channel) * row->places + place;
        count = row->channels - channel < count ? row->channels - channel : count;
    }
    block->start = start;
    block->count = count;
    block->position = (uint32_t)(row->counter + index) * GOLDEN;
    block->spacing = (uint32_t)row->places * GOLDEN;
}

static inline int has(const Block *block, Column column) {
    return block->present & SET(column);
}

static inline void *memory(const Block *block, Column column) {
    int width = block->job->formats[column] == FP32 ? 4 : 2;
    return (char *)(intptr_t)block->row->address[column] + block->start * width;
}

static inline void load(Block *block, Column column) {
    int format = block->job->formats[column], count = block->count;
    const uint16_t *halves = memory(block, column);
    float *values = format == FP32 ? memory(block, column) : block->widened[column];
    block->values[column] = values;
    if (format == BF16) {
        FOR_EACH(i, count) values[i] = from_bf16(halves[i]);
    } else if (format == FP16) {
        FOR_EACH(i, count) values[i] = from_fp16(halves[i]);
    }
}

/* A weight that is not its master rounded has been loaded or clamped, and is then the value. */
static inline float master_of_bf16(float master, float weight) {
    uint32_t bits = bits_of(master); /* Rounded within its 32 bits, which needs no shuffles. */
    float rounded = from_bits((bits + 0x7FFFu + (bits >> 16 & 1)) & 0xFFFF0000u);
    return (rounded == weight) & (master == master) ? master : weight;
}

static inline float master_of_fp16(float master, float weight) {
    return from_fp16(nearest_fp16(master)) == weight ? master : weight;
}

/* Put the masters' values in place of the weights that were just loaded. */
static inline void load_masters(Block *block) {
    const float *masters = memory(block, MASTER);
    float *values = block->widened[PARAM];
    if (block->job->formats[PARAM] == BF16) {
        FOR_EACH(i, block->count) values[i] = master_of_bf16(masters[i], values[i]);
    } else {
        FOR_EACH(i, block->count) values[i] = master_of_fp16(masters[i], values[i]);
    }
}

static inline void store(Block *block, Column column) {
    int format = block->job->formats[column], count = block->count;
    if (format == ABSENT || format == FP32) return;
    uint16_t *halves = memory(block, column);
    const float *values = block->widened[column];
    uint32_t position = block->position, spacing = block->spacing, stream = stream_of(column);

    if (format == BF16 && block->job->stochastic) {
        for (int i = 0; i < count; i++, position += spacing)
            halves[i] = to_bf16(values[i], word_of(position) * stream >> 16);
    } else if (format == BF16) {
        FOR_EACH(i, count) halves[i] = nearest_bf16(values[i]);
    } else if (block->job->stochastic) {
        for (int i = 0; i < count; i++, position += spacing)
            halves[i] = to_fp16(values[i], word_of(position) * stream >> 19);
    } else {
        FOR_EACH(i, count) halves[i] = nearest_fp16(values[i]);
    }
}

/* The two columns have one format. */
static inline void copy(Block *block, Column to, Column from) {
    int width = block->job->formats[to] == FP32 ? 4 : 2;
    memcpy(memory(block, to), memory(block, from), block->count * width);
}
