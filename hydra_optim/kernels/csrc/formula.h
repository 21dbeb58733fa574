/* The numbers of an update, and the arithmetic that several passes share. */
#pragma once

#include <math.h>

#include "job.h"

/* The job's numbers, with those that differ from row to row. Passed by value, so that the compiler
   knows that no store to a tensor changes them. */
typedef struct {
    float lr, grad_scale, l2, decay, keep, eps;
    float beta1, grad_weight, beta2, square_weight;
    float unbias; /* Both bias corrections, which spares a multiply. `eps` is scaled to match. */
    float factor, alpha, average_weight;
    int first_step, nesterov, normalize_first;
} Formula;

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

/* As torch's: exact at both ends. */
static inline float lerp(float from, float to, float weight) {
    return (weight < 0.5f ? from : to) + (weight < 0.5f ? weight : weight - 1) * (to - from);
}

/* With no decay, an infinite weight must not make a NaN. */
static inline float with_decay(float value, float param, float decay) {
    return decay != 0 ? value + decay * param : value;
}

/* Clipped, negated to maximize, and with the weight decay that is added to it. */
static inline float gradient(Formula f, float grad, float param) {
    return with_decay(grad * f.grad_scale, param, f.l2);
}

static inline void adam_moments(Formula f, float grad, float param, float *moment, float *square) {
    grad = gradient(f, grad, param);
    *moment = f.beta1 * *moment + f.grad_weight * grad;
    *square = f.beta2 * *square + f.square_weight * grad * grad;
}
