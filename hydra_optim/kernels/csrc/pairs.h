/* In bf16, arithmetic takes longer than memory does. So the commonest step has a loop of its own,
   which gives the same bits as `run_block`. It takes two neighbours as one 32-bit word, and needs
   no shuffles. A NaN made from bf16 has no low bits to carry, and so needs no test. */
#pragma once

#include "block.h"
#include "formula.h"

typedef uint32_t __attribute__((aligned(2), may_alias)) Pair;

static inline int suits_pairs(const Job *job, Formula f) {
    const int32_t *formats = job->formats;
    return job->stochastic && f.l2 == 0 && !isnan(f.grad_scale)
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
}
