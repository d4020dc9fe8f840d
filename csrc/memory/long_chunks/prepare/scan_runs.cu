// A segmented scan along each run of sorted entries, which sums its log-decay and lists its writes.
// A warp owns one task. Bound by L2, through which it gathers the weights and writes its records.
//
// Macros: those of chunk.cuh.
#include "memory/long_chunks/backward/hot_groups.cuh"
#include "memory/long_chunks/backward/pair_gradients.cuh"
#include "memory/long_chunks/hot_runs.cuh"

// Appends the flagged lanes to a list whose end is `next`. Returns this lane's place in it.
inline int compact(bool flag, int& next) {
  const unsigned flagged = ballot(flag);
  const int place = next + __popc(flagged & lanes_below());
  next += __popc(flagged);
  return place;
}

// Goes back through a task's runs: where each ends, and how much a write decays until then.
inline void find_run_ends(const Task& task, const BackwardEntry* entries, RunExtent* extents,
                          const HotGroups& hot, const WorkList& long_runs) {
  const int lane = lane_id();
  int carry = 0;
  for (int i = task.end - 1 - lane; i + lane >= task.begin; i -= 32) {
    const bool live = i >= task.begin;
    const bool ends_run = !live || i + 1 == task.end || entries[i + 1].starts_run;
    const int end = i + segmented_scan(1, ends_run, carry);
    if (!live) {
      continue;
    }
    const BackwardEntry entry = entries[i];
    if (i % 32 == 0 && !entry.starts_run && end - i > 32) {
      hot.add(i / 32);
    }
    if (entry.starts_run && end - i > 32) {
      const int writes = extents[end - 1].writes_end - extents[i].writes_begin;
      if ((end - i) * writes > MAX_SHORT_RUN_PAIRS) {
        long_runs.add(i);
      }
    }
    const float decay_to_end = entries[end - 1].log_decay.decay_since(entry.log_decay);
    extents[i].end = end;
    extents[i].decay_to_end = decay_to_end;
  }
}

// A task's `writes` and `updates` are packed from the position of its first entry.
//
// With `latest_versions`, only a sequence that outlasts the chunk is updated, into a new version.
// If `versions_per_chunk` is 0, that is numbered by its slot, and replaces the last one. Otherwise
// each chunk has that many rows of its own.
//
// `backward_entries`, `run_extents`, `hot_entry_groups` and `long_runs` are null without a
// backward, and `hot_runs` for short chunks.
KERNEL(128)
scan_runs(ChunkShape shape, const TokenInfo* tokens, const EntryWeight* weights,
          const SortedEntry* sorted, const int* task_starts, Write* writes,
          EarlierWrites* earlier_writes, Update* updates, int* update_counts, int* latest_versions,
          int versions_per_chunk, BackwardEntry* backward_entries, RunExtent* run_extents,
          HotRuns* hot_runs, int* hot_entry_groups, int* long_runs) {
  const int lane = lane_id();
  const i64 chunk = global_warp_id() / shape.tasks();
  const i64 offset = chunk * shape.entries();
  const Task task(task_starts, shape, chunk, global_warp_id() % shape.tasks());
  tokens += chunk * shape.C;
  weights += offset;
  sorted += offset;

  // The chunk's warps bring what they gather from into L2 together, in order.
  prefetch_share(weights, TASK_ENTRIES, global_warp_id() % shape.tasks());

  int next_write = task.begin;
  int next_update = task.begin;
  int writes_carry = 0;
  double log_decay_carry = 0;
  for (int i = task.begin + lane; i - lane < task.end; i += 32) {
    const bool live = i < task.end;
    const SortedEntry here = sorted[live ? i : task.begin];
    const SortedEntry previous = live && i > task.begin ? sorted[i - 1] : SortedEntry{0, -1};
    const int t = here.entry / ENTRIES;
    const TokenInfo token = tokens[t];
    const EntryWeight given = weights[here.entry];
    const bool starts_run = previous.slot != here.slot || previous.entry / ENTRIES < token.begin;
    const bool is_write = live && here.entry % ENTRIES < WRITES;
    const bool is_update = is_write && (!latest_versions || token.end > shape.C);

    const LogDecay log_decay =
        LogDecay::of(segmented_scan<double>(given.log_decay, starts_run, log_decay_carry));
    const int writes_before = segmented_scan<int>(is_write, starts_run, writes_carry) - is_write;
    const int write = compact(is_write, next_write);
    const int update = compact(is_update, next_update);
    if (!live) {
      continue;
    }

    const float weight = token.beta * given.weight;
    earlier_writes[offset + i] = {write - writes_before, write, log_decay};
    if (is_write) {
      writes[offset + write] = Write::of(t, weight, log_decay);
    }
    if (is_update) {
      updates[offset + update] = {short(t), writes_before ? CONTINUES_RUN : STARTS_RUN, here.slot,
                                  weight, expf(given.log_decay)};
      if (hot_runs) {
        hot_runs[chunk].count(writes_before);
      }
      if (latest_versions && writes_before == 0) {
        const bool by_position = versions_per_chunk && versions_per_chunk < shape.S;
        latest_versions[chunk * shape.S + here.slot] =
            chunk % shape.N * versions_per_chunk + (by_position ? i : here.slot);
      }
    }
    if (backward_entries) {
      backward_entries[offset + i] = {short(t), !is_write, starts_run, given.weight, log_decay};
      run_extents[offset + i] = {write - writes_before, write};
    }
  }
  if (lane == 0) {
    update_counts[global_warp_id()] = next_update - task.begin;
  }
  if (!backward_entries) {
    return;
  }
  __syncwarp();
  find_run_ends(task, backward_entries + offset, run_extents + offset,
                HotGroups(hot_entry_groups, shape, chunk), long_runs_of(long_runs, shape, chunk));
}
