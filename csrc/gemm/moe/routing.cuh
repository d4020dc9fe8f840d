// A pair is one of a token's `top_k` choices of an expert. The experts' products take the pairs in
// order of expert, and a pair's place is its row there. Order within an expert changes no result.
#pragma once
#include "common/tensor.cuh"
#include "common/warp.cuh"

constexpr int MAX_EXPERTS = 512;  // as in gemm/moe_inputs.py

struct Routing {
  int tokens, top_k, experts;
};

struct Pairs : Routing {
  Strided<const Config::ExpertId, 2> ids;

  int count() const { return tokens * top_k; }

  // `experts` stands for one on another rank, and for a bad id. These have no place.
  int expert_of(unsigned pair) const {
    const Config::ExpertId id = ids(pair / top_k, pair % top_k);
    return in_range(id, experts) ? int(id) : experts;
  }
};
