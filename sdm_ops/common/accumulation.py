"""What the planners of both attentions share with csrc/attention/accumulation.cuh."""

MAX_STRETCH_BITS = 16  # the tensor cores sum at most 2^this keys into one accumulator
