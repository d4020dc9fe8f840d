"""What planners share with csrc/common/attention/accumulation.cuh."""

MAX_STRETCH_BITS = 16  # the tensor cores sum at most 2^this terms into one accumulator
