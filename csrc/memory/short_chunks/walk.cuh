// Goes over a chunk's entries by run: a team takes a slot's row through the steps of its run.
#pragma once
#include "memory/short_chunks/sweep.cuh"

enum class Direction { FORWARD, REVERSE };

// The next steps of a team's run, one in each lane. Lanes past the run's end hold a step that
// changes nothing, so the warp can go on until its longest run ends.
struct StepGroup {
  Step own;
  bool is_live;  // whether `own` is real
  int count;     // of the warp's longest

  // Calls visit(lane) for each step in turn.
  template <class Visit>
  void for_each(Visit visit) const {
    UNROLL
    for (int lane = 0; lane < TEAM_LANES; lane++) {
      if (lane == 0 || lane < count) {
        visit(lane);
      }
    }
  }
};

// What a team needs of a step to apply it: a weight, and a row among some tiles.
struct Operand {
  unsigned weight_and_row;

  Operand(float weight, int row) : weight_and_row(__float_as_uint(weight) | row) {}

  Operand of_lane(int lane) const {
    Operand other = *this;
    other.weight_and_row = from_lane<TEAM_LANES>(weight_and_row, lane);
    return other;
  }
  float weight() const { return __uint_as_float(weight_and_row & ~ENTRY_MASK); }
  int row() const { return weight_and_row & ENTRY_MASK; }
};

// A team's run. A team that has none holds one without steps.
template <Direction DIRECTION>
struct RunWalk {
  int slot;
  int begin, length;
  const Step* steps;  // of the chunk
  Step first;         // this lane's, of the first group

  RunWalk(const Run& run, const Step* steps)
      : slot(run.slot), begin(run.steps.begin()), length(run.steps.length()), steps(steps) {}

  bool exists() const { return length > 0; }

  // For storing its row. A slot with many steps is likely to be used again in the next chunk, and
  // L2 has room for only those. The whole warp calls this.
  CachePolicy cache_policy() const {
    constexpr int HOT_STEPS = 6;
    return CachePolicy::keep_if(__reduce_max_sync(ALL_LANES, unsigned(length)) >= HOT_STEPS);
  }

  // This lane's step, after `done` steps. Past the run's end, it is one that exists.
  const Step* own_step(int done) const {
    const int i = max(min(done + lane_in_team(), length - 1), 0);
    const int reversed = max(begin + length - 1 - i, 0);
    return steps + unsigned(DIRECTION == Direction::FORWARD ? begin + i : reversed);
  }

  // Calls visit(group) until the warp's longest run ends.
  template <class Visit>
  void for_each_group(Visit visit) const {
    constexpr Step NOTHING = {0, 1.f};
    const int longest = __reduce_max_sync(ALL_LANES, unsigned(length));
    Step next = first;
    NO_UNROLL
    for (int done = 0; done < longest; done += TEAM_LANES) {
      const bool is_live = done + lane_in_team() < length;
      const StepGroup group = {is_live ? next : NOTHING, is_live, longest - done};
      if (done + TEAM_LANES < longest) {
        next = *own_step(done + TEAM_LANES);
      }
      visit(group);
    }
  }
};

// What each thread has asked for, ahead of one turn of its team.
template <class State>
struct WalkStage {
  typename State::Staged row;
  Step first_steps[THREADS];
  float slot_values[THREADS];
  Run later_runs[THREADS];  // the run that will use this stage next
};

template <class State>
using WalkStorage = WalkStage<State>[Slab::STAGES];

// Shares a chunk's runs among the teams, and calls walk(run, row, slot_values[slot]) for each.
// `slot_values` may be null. It ends with a barrier.
//
// While a team walks one run, cp.async brings all that it needs for its next ones. Plain loads
// would not do: the compiler makes a loop wait for all of those at once.
template <Direction DIRECTION, class State, class Walk>
void for_each_run(WalkStorage<State>& stages, const State& state, const Chunk& chunk,
                  const float* slot_values, Walk walk) {
  constexpr int STAGES = Slab::STAGES;
  const unsigned count = chunk.token.runs;
  const Run* runs = in_register(chunk.tables.runs);
  const Step* steps = in_register(chunk.tables.steps);
  const auto start = [&](unsigned turn, const Run& listed) {
    WalkStage<State>& stage = stages[turn % STAGES];
    const RunWalk<DIRECTION> run(listed, steps);
    if (run.exists()) {
      state.stage(stage.row, run.slot);
      cp_async<sizeof(Step)>(&stage.first_steps[threadIdx.x], run.own_step(0), true);
      if (slot_values) {
        cp_async<4>(&stage.slot_values[threadIdx.x], slot_values + unsigned(run.slot), true);
      }
    }
    const unsigned later = (turn + STAGES) * TEAMS + team_id();
    cp_async<sizeof(Run)>(&stage.later_runs[threadIdx.x], runs + later, later < count);
    cp_async_commit();
  };

  keep_in_step();
  Run started[STAGES];
  UNROLL
  for (int turn = 0; turn < STAGES; turn++) {
    const unsigned index = turn * TEAMS + team_id();
    started[turn] = index < count ? runs[index] : Run{};
  }
  UNROLL
  for (int turn = 0; turn < STAGES; turn++) {
    start(turn, started[turn]);
  }
  NO_UNROLL
  for (unsigned turn = 0; ballot(started[0].steps.length()); turn++) {
    const WalkStage<State>& stage = stages[turn % STAGES];
    cp_async_wait<STAGES - 1>();
    RunWalk<DIRECTION> run(started[0], steps);
    run.first = stage.first_steps[threadIdx.x];
    const TeamRow row = State::staged_row(stage.row);
    const float slot_value = stage.slot_values[threadIdx.x];
    started[0] = started[STAGES - 1];
    started[STAGES - 1] = stage.later_runs[threadIdx.x];
    __syncwarp();  // the stage has been read
    start(turn + STAGES, started[STAGES - 1]);
    walk(run, row, slot_value);
  }
  cp_async_wait_all();
  __syncthreads();
}

// One write of the recurrence. The backward replays it, and must get the same bits.
inline void apply_write(TeamRow& row, float decay, float k, const FloatRow& delta) {
  row.scale(decay);
  row.add(k, delta);
}
