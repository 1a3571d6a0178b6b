"""The passes, in their order. Each is a function from a `Step` to one with the same results."""

from collections.abc import Callable
from functools import partial

from ..ir import Step
from . import casts, free_sizes, inplace, rewrite, shrink

Pass = Callable[[Step], Step]

# These only spell out what eager does, so the baseline is taken after them.
AS_EAGER: tuple[Pass, ...] = (rewrite.settle_gradients,)

# First make the step smaller. Some of these leave calls that nothing reads.
SHRINKING: tuple[Pass, ...] = (
    free_sizes.drop_whole_slices,
    shrink.drop_running_statistics,
    shrink.drop_clones,
    shrink.clamp_backward_reads_result,
    shrink.unpool_without_input,
    shrink.add_into_slices,
    shrink.split_convolution_backward,
    shrink.narrow_dropout_masks,
    shrink.drop_unused,
    rewrite.keep_mixed_precision,
)

# Tiles, if the planner chooses any, are made here, after these in place of those.
BEFORE_TILES: tuple[Pass, ...] = tuple(
    partial(shrink.add_into_slices, only_columns=True) if each is shrink.add_into_slices else each
    for each in SHRINKING
)

# Groups are made after these. One pads and adds a slice's gradient in a single pass.
BEFORE_FUSION = tuple(each for each in SHRINKING if each is not shrink.add_into_slices)

# Then settle what may run again. The passes after `limit_reruns` go by its verdicts.
SETTLING: tuple[Pass, ...] = (
    rewrite.limit_reruns,
    shrink.normalize_from_statistics,
    inplace.add_twins,
    # These name calls, so no later pass may replace one.
    rewrite.repeat_regions,
    rewrite.hold_unrepeatable,
)

# Groups are made after the first of those, and given their kernels before the others.
AFTER_FUSION = SETTLING[1:]

PASSES = (*SHRINKING, *SETTLING)

# A layer inside a live step reruns nothing, and autograd settles its gradients.
OF_A_LAYER: tuple[Pass, ...] = (
    free_sizes.drop_whole_slices,
    casts.drop_repeated_casts,
    shrink.drop_running_statistics,
    shrink.drop_clones,
    shrink.clamp_backward_reads_result,
    shrink.unpool_without_input,
    shrink.add_into_slices,
    shrink.drop_unused,
    inplace.add_twins,
)


def run(step: Step, passes: tuple[Pass, ...]) -> Step:
    for rewrite_step in passes:
        step = rewrite_step(step)
    return step
