/* What Python hands over. The enums follow work.py and table.py, and Job follows cpu.py. */
#pragma once

#include <stdint.h>

typedef struct Pass Pass;
typedef enum { PARAM, MOMENT, SQUARE, MAX_SQUARE, GRAD, SLOW, AVERAGE, MASTER, COLUMNS } Column;
enum { ABSENT, FP32, BF16, FP16 };
enum { BASELINE, AVX2, AVX512, INSTRUCTION_SETS };

/* One parameter. Its tensors are dense, are laid out alike, and overlap no other. */
typedef struct {
    int64_t address[COLUMNS];
    int64_t size, counter, channels, places, first_chunk;
    double lr, l2, decay;
} Row;

typedef struct {
    const Pass *pass; /* `kind` in Python, where `pass` is a keyword. */
    const Row *rows;
    const float *steps, *factors; /* One for each row, or NULL. */
    float *norms;                 /* One for each row; for LAMB, then one more for each. */
    int64_t row_count, chunk_count, chunk_size;
    double log_beta1, log_beta2;
    int32_t threads, instructions, stochastic;
    int32_t nesterov, normalize_first;
    int32_t formats[COLUMNS];
    float grad_scale, eps;
    float beta1, grad_weight, beta2, square_weight;
    float alpha, average_weight;
} Job;
