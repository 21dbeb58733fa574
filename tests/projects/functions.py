"""The curves that a user has to write as functions, since no key says them."""

import math


def exponential_ramp(step, total_steps, decay, tau):
    return -decay * math.expm1(-(step + 1) / tau)


def power_average(step, total_steps, exponent):
    return (step / (step + 1)) ** exponent


def half_life_ramp(step, total_steps, batch_size, half_life, ramp, extra_step_every):
    """The average rests in a step that an extra one follows, and so moves once in a batch."""
    rounds, place = divmod(step, extra_step_every + 1)
    if place == 0:
        return 1
    images = (rounds * extra_step_every + place - 1) * batch_size
    return 2 ** (-batch_size / min(half_life, ramp * images)) if images else 0


def interval_within_epochs(step, total_steps, decay, every, batch_size, steps_per_epoch, warmup):
    """The interval starts again with each epoch. A decay of 1 rests, and one of 0 copies."""
    if step % steps_per_epoch % every:
        return 1
    if step <= warmup * steps_per_epoch:
        return 0
    epochs = total_steps / steps_per_epoch
    return max(0, 1 - (1 - decay) * batch_size * every / epochs)


def noam_after_a_full_step(step, total_steps, warmup):
    return min(step / warmup, math.sqrt(warmup / step)) if step else 1


def rise_hold_square(step, total_steps, warmup, fall_from, fall):
    """Steps count from 1. The rise and the fall each stop one step short of their goal."""
    if step + 1 < fall_from:
        return min(step + 1, warmup - 1) / warmup
    return (max(1, fall_from + fall - step - 1) / fall) ** 2


def two_cosines(step, total_steps, turn, values):
    """The second starts from the last value that the first has used, just short of its goal."""
    (first, middle, last), rise = values, round(turn * total_steps)
    top = _cosine(first, middle, min(step, rise - 1) / rise)
    return _cosine(
        top, last, min(max(0, step - rise), total_steps - rise - 1) / (total_steps - rise)
    )


def _cosine(start, end, done):
    return start + (end - start) * math.sin(done * math.pi / 2) ** 2
