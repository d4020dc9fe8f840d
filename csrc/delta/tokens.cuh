// The tokens' tensors. It takes the types Element, Gate and Beta from the kernel's Config.
#pragma once
#include "common/tensor.cuh"

// As `Tokens` in delta/inputs.py. Each is indexed by batch, token and head.
struct Tokens {
  Strided<const Config::Element, 3> q;
  Strided<const Config::Element, 3> k;
  Strided<const Config::Element, 3> v;
  Strided<const Config::Gate, 3> g;
  Strided<const Config::Beta, 3> beta;
};
