/* The passes of reference.py, for the CPU. loops.h makes their loops, and run.c runs them. */

#include "loops.h"

#define MOMENTS (SET(MOMENT) | SET(SQUARE))

/* Adam's direction is `unbias` times this. */
static inline float adam_ratio(Formula f, float moment, float square) {
    return moment / (sqrtf(square) + f.eps);
}

static inline Element adam(Element e, Formula f) {
    adam_moments(f, e.grad, e.param, &e.moment, &e.square);
    e.max_square = e.columns & SET(MAX_SQUARE) ? LARGER(e.max_square, e.square) : e.square;
    e.param = f.keep * e.param - f.lr * f.unbias * adam_ratio(f, e.moment, e.max_square);
    return e;
}
ELEMENTWISE(adam, MOMENTS, SET(MAX_SQUARE));

static inline Element sgd(Element e, Formula f) {
    float direction = gradient(f, e.grad, e.param);
    if (e.columns & SET(MOMENT)) {
        float blended = f.beta1 * e.moment + f.grad_weight * direction;
        e.moment = f.first_step ? direction : blended;
        direction = f.nesterov ? direction + f.beta1 * e.moment : e.moment;
    }
    e.param = f.keep * e.param - f.lr * direction;
    return e;
}
ELEMENTWISE(sgd, 0, SET(MOMENT));

static inline Element lion(Element e, Formula f) {
    float grad = gradient(f, e.grad, e.param), blend = lerp(e.moment, grad, f.grad_weight);
    float sign = (blend > 0) - (blend < 0); /* 0 for a NaN, as in torch. */
    e.moment = lerp(e.moment, grad, f.square_weight);
    e.param = f.keep * e.param - f.lr * sign;
    return e;
}
ELEMENTWISE(lion, SET(MOMENT), 0);

static inline Element novograd(Element e, Formula f) {
    float scale = f.normalize_first ? f.factor : 1;
    float rate = f.lr * f.unbias * (f.normalize_first ? 1 : f.factor);
    float latest = with_decay(e.grad * f.grad_scale * scale, e.param, f.l2);
    e.moment = f.beta1 * e.moment + f.grad_weight * latest;
    e.param = f.keep * e.param - rate * e.moment;
    return e;
}
ELEMENTWISE(novograd, SET(MOMENT), 0);

static inline float lamb_update(Formula f, float param, float moment, float square) {
    return with_decay(f.unbias * adam_ratio(f, moment, square), param, f.decay);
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
BLOCKWISE(lamb_moments, .reads = SET(PARAM) | SET(GRAD) | MOMENTS, .writes = MOMENTS,
          .norm_count = 2);

static inline Element lamb_weights(Element e, Formula f) {
    e.param -= f.lr * f.factor * lamb_update(f, e.param, e.moment, e.square);
    return e;
}
UPDATE(lamb_weights, MOMENTS, SET(PARAM), 0, .backwards = 1);

static inline Element finish(Element e, Formula f) { return e; }
UPDATE(finish, 0, 0, 0);

static inline void norm(Block *block, Formula f, Sum sums[2]) {
    add_squares(&sums[0], block->values[PARAM], block->count);
}
BLOCKWISE(norm, .reads = SET(PARAM), .norm_count = 1, .backwards = 1);

static inline void max_norm(Block *block, Formula f, Sum sums[2]) {
    keep_largest(&sums[0], block->values[PARAM], block->count);
}
BLOCKWISE(max_norm, .reads = SET(PARAM), .norm_count = 1, .backwards = 1);
