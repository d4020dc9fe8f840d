"""The groups of dtypes that ops accept."""

import torch

E4M3 = torch.float8_e4m3fn
HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)
