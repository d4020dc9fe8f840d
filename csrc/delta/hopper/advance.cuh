// What a sweep does with one chunk: it takes a slab of the state forward, or of its gradient back.
#pragma once
#include "delta/hopper/sweep.cuh"

// The stage's values are v. It writes at most one of the readings `y` and the trail.
template <bool READS, bool LEAVES_TRAIL>
void advance_state(Slab& state, Stage& stage, const Job& job, const Chunk& chunk,
                   const Strided<Element, 3>& y, const Trail& trail) {
  // What the keys and queries read from the chunk's first state.
  Sums keyed, readings;
  Operand rounded[Slab::ROUNDED];
  state.read(rounded, [&](int first) {
    begin_products(rounded);
    state.multiply_keys(keyed, rounded, stage.k, first);
    if constexpr (READS) {
      state.multiply_keys(readings, rounded, stage.q, first);
    }
  });
  if (LEAVES_TRAIL && !chunk.is_first) {
    state.leave_in(trail, job, chunk.begin);
  }
  const Operand wanted = Operand::load_transposed(stage.own_values());
  finish_products<READS>(keyed);

  // Each token's miss: first against that state, and then with the chunk's earlier writes.
  Operand first_misses =
      Operand::of([&](int i) { return wanted[i] - at_column(stage.weights[READ], i) * keyed[i]; });
  Sums& misses = keyed;
  begin_products(first_misses, misses);
  multiply_by_inverse<TRANSPOSED>(misses, first_misses, stage);
  // Any sooner, and ptxas would wait for the queries' products as well as the keys'.
  state.scale(stage.weights[CARRY][0]);
  if constexpr (READS) {
    finish_products<1>(readings, rounded);
    UNROLL
    for (int i = 0; i < 32; i++) {
      readings[i] *= at_column(stage.weights[QUERY], i);
    }
  }
  finish_products(misses, first_misses);

  Operand rounded_misses = Operand::rounded(misses);
  Operand writes =
      Operand::of([&](int i) { return misses[i] * at_column(stage.weights[WRITE], i); });
  if constexpr (READS) {
    begin_products(rounded_misses, readings, writes, state.tiles);
    multiply<TRANSPOSED>(readings, rounded_misses, stage.triangles[READINGS]);
    wgmma_commit();
    state.add(writes, stage.k);
    finish_products<1>(readings, rounded_misses);
    hand_over(y, Operand::rounded(readings), stage, job, chunk);
  } else {
    begin_products(writes, state.tiles);
    state.add(writes, stage.k);
    if constexpr (LEAVES_TRAIL) {
      hand_over(trail.values, rounded_misses, stage, job, chunk);
    }
  }
  finish_products(state.tiles, writes);
}

// The stage's values are dy, and the trail gets the gradient of v.
inline void advance_gradient(Slab& d_state, Stage& stage, const Job& job, const Chunk& chunk,
                             const Trail& trail) {
  // A miss reaches the chunk's last state, and the readings of the chunk's later tokens.
  Sums d_misses;
  Operand rounded[Slab::ROUNDED];
  d_state.read(rounded, [&](int first) {
    begin_products(rounded);
    d_state.multiply_keys(d_misses, rounded, stage.k, first);
  });
  if (!chunk.is_last) {
    d_state.leave_in(trail, job, chunk.begin + CHUNK);
  }
  Operand d_readings = Operand::load_transposed(stage.own_values());
  finish_products(d_misses, rounded);
  UNROLL
  for (int i = 0; i < 32; i++) {
    d_misses[i] *= at_column(stage.weights[WRITE], i);
  }
  begin_products(d_misses, d_readings);
  multiply<AS_IS>(d_misses, d_readings, stage.triangles[READINGS]);
  wgmma_commit();
  d_state.scale(stage.weights[CARRY][0]);
  finish_products(d_misses, d_readings);

  // The queries and the keys both read the chunk's first state.
  Operand rounded_misses = Operand::rounded(d_misses);
  Sums& dv = d_misses;
  begin_products(rounded_misses, dv);
  multiply_by_inverse<AS_IS>(dv, rounded_misses, stage);
  Operand by_queries =
      Operand::of([&](int i) { return d_readings[i] * at_column(stage.weights[QUERY], i); });
  begin_products(by_queries, d_state.tiles);
  d_state.add(by_queries, stage.q);
  finish_products<1>(dv, rounded_misses);
  Operand by_keys = Operand::of([&](int i) { return dv[i] * -at_column(stage.weights[READ], i); });
  begin_products(by_keys);
  d_state.add(by_keys, stage.k);
  hand_over(trail.values, Operand::rounded(dv), stage, job, chunk);
  finish_products(d_state.tiles, by_queries, by_keys);
}
