/* A few elements of one row, read as fp32 and written back with rounding. See rounding.py. */
#pragma once

#include <math.h>
#include <string.h>

#include "job.h"

#ifndef BLOCK
#define BLOCK 256 /* So few that every loop after the first finds them in the nearest cache. */
#endif
#ifndef AHEAD
#define AHEAD 0
#endif
#define CACHE_LINE 64
#define MULTIPLIER 0x915F77F5u
#define SMALLEST_NORMAL_FP16 0x1p-14f
#define FP16_REBIAS ((127u - 15u) << 23)

/* The iterations are independent, which lets the compiler use vectors without checking. */
#define FOR_EACH(i, count) _Pragma("omp simd") for (int i = 0; i < (count); i++)

typedef struct {
    _Alignas(CACHE_LINE) float widened[COLUMNS][BLOCK];
    uint32_t words[BLOCK];
    float *values[COLUMNS]; /* To be changed in place. In fp32 they are the tensor's very memory. */
    const Job *job;
    const Row *row;
    int64_t start;
    int count;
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

static inline uint32_t mix(uint32_t word) {
    word = (word ^ word >> 16) * 0x7FEB352Du;
    word = (word ^ word >> 15) * 0x846CA68Bu;
    return word ^ word >> 16;
}

/* Each element's random word, from its index in row-major order. */
static inline void draw_words(Block *block) {
    const Row *row = block->row;
    if (row->places == 1) {
        uint32_t first = row->counter + block->start;
        FOR_EACH(i, block->count) block->words[i] = mix(first + i);
        return;
    }
    int64_t pixel = block->start / row->channels, channel = block->start % row->channels;
    int64_t image = pixel / row->places, place = pixel % row->places;
    for (int done = 0; done < block->count; channel = 0) {
        int left = block->count - done;
        int run = row->channels - channel < left ? row->channels - channel : left;
        uint32_t first = row->counter + (image * row->channels + channel) * row->places + place;
        uint32_t stride = row->places, *words = block->words + done;
        FOR_EACH(i, run) words[i] = mix(first + i * stride);
        done += run;
        if (++place == row->places) place = 0, image++;
    }
}

static inline int has(const Block *block, Column column) {
    return block->job->formats[column] != ABSENT;
}

static inline void *memory(const Block *block, Column column) {
    int width = block->job->formats[column] == FP32 ? 4 : 2;
    return (char *)(intptr_t)block->row->address[column] + block->start * width;
}

/* Ask for a later block's elements, so that memory is busy while we compute. */
static inline void prefetch(const Block *block, Column column) {
#if AHEAD
    int bytes = BLOCK * (block->job->formats[column] == FP32 ? 4 : 2);
    uintptr_t later = (uintptr_t)memory(block, column) + AHEAD * bytes;
    for (int offset = 0; offset < bytes; offset += CACHE_LINE)
        __builtin_prefetch((const void *)(later + offset), 0, LOC);
#endif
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

static inline void store(Block *block, Column column) {
    int format = block->job->formats[column], count = block->count;
    if (format == ABSENT || format == FP32) return;
    uint16_t *halves = memory(block, column);
    const float *values = block->widened[column];
    const uint32_t *words = block->words;
    uint32_t stream = MULTIPLIER;
    for (int power = 0; power < (int)column; power++) stream *= MULTIPLIER;

    if (format == BF16 && block->job->stochastic) {
        FOR_EACH(i, count) halves[i] = to_bf16(values[i], words[i] * stream >> 16);
    } else if (format == BF16) {
        FOR_EACH(i, count) halves[i] = nearest_bf16(values[i]);
    } else if (block->job->stochastic) {
        FOR_EACH(i, count) halves[i] = to_fp16(values[i], words[i] * stream >> 19);
    } else {
        FOR_EACH(i, count) halves[i] = nearest_fp16(values[i]);
    }
}

/* The two columns have one format. */
static inline void copy(Block *block, Column to, Column from) {
    int width = block->job->formats[to] == FP32 ? 4 : 2;
    memcpy(memory(block, to), memory(block, from), block->count * width);
}
