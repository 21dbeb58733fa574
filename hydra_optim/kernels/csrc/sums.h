/* The sums behind norms. Their order is fixed, whichever instructions are used. */
#pragma once

#include "block.h"

#define LANES 32
#define PARTS 4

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
