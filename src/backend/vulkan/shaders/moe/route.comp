#version 460
// Chooses one row's experts. Each that is on a short list counts those ahead of it, which gives its place without any
// sorting, lets the lower index win a tie, and chooses distinct experts even among NaNs.
#include "common.glsl"
#include "formulas.glsl"

PUSHED(RouteArgs, logits)

const int kMaxExperts = 1024;
const int kMaxTopK = 32;
const int kMaxGroups = 32;

shared float scores[kMaxExperts];
// These are seldom in a cache, so they are loaded with the logits, in one wait.
shared float biases[kMaxExperts];
shared bool present[kMaxExperts + 1];
shared uint ranks[kMaxExperts];
shared uint merits[kMaxGroups];
shared int chosen[kMaxTopK];
shared uvec2 short_list[kMaxExperts];  // ranks and experts
shared int listed;

void keep_best_groups() {
  int size = args.count / args.groups;
  for (int group = thread_index(); group < args.groups; group += kThreads) {
    uvec2 best = uvec2(0);
    for (int expert = group * size; expert < (group + 1) * size; ++expert) {
      best = uvec2(max(best.x, ranks[expert]), max(best.y, min(best.x, ranks[expert])));
    }
    merits[group] = sort_key(from_sort_key(best.x) + from_sort_key(best.y));
  }
  barrier();
  for (int expert = thread_index(); expert < args.count; expert += kThreads) {
    int own = expert / size;
    int ahead = 0;
    for (int group = 0; group < args.groups; ++group) {
      if (merits[group] > merits[own] || merits[group] == merits[own] && group < own) ++ahead;
    }
    if (ahead >= args.top_groups) ranks[expert] = 0;
  }
  barrier();
}

// A rank that at least top_k experts reach: the least of the best in so many runs of them.
uint rank_to_reach() {
  int run = min(1 << findMSB(min(args.count, kThreads) / args.top_k), kSubgroup);
  uint best = 0;
  for (int expert = thread_index(); expert < args.count; expert += kThreads) best = max(best, ranks[expert]);
  for (int lanes = 1; lanes < run; lanes *= 2) best = max(best, subgroupShuffleXor(best, lanes));
  return ~workgroup_max(thread_index() < run * args.top_k ? ~best : 0);
}

void main() {
  int row = workgroup().x;
  int thread = thread_index();
  bool has_extra = Matrices(args.matrices).at[args.choices > args.top_k ? args.count : 0].rows != 0;
  uint largest = 0;
  for (int expert = thread; expert < args.count; expert += kThreads) {
    float logit = capped(Floats(args.logits).at[row * args.logits_stride + expert], args.cap);
    biases[expert] = value_or(args.selection_bias, expert, 0);
    present[expert] = Matrices(args.matrices).at[expert].rows != 0;
    ranks[expert] = sort_key(logit);
    scores[expert] = args.softmax != 0 ? logit : sigmoid(logit);
    largest = max(largest, sort_key(logit));
  }
  if (args.softmax != 0) {
    float most = from_sort_key(workgroup_max(largest));
    float total = 0;
    for (int expert = thread; expert < args.count; expert += kThreads) {
      total += scores[expert] = exp(scores[expert] - most);
    }
    total = workgroup_sum(total);
    for (int expert = thread; expert < args.count; expert += kThreads) scores[expert] /= total;
  }
  for (int expert = thread; args.selection_bias != 0 && expert < args.count; expert += kThreads) {
    ranks[expert] = sort_key(scores[expert] + biases[expert]);
  }
  if (thread == 0) present[args.count] = has_extra;
  if (thread == 0) listed = 0;
  barrier();
  if (args.groups > 1) keep_best_groups();

  uint bound = rank_to_reach();
  for (int expert = thread; expert < args.count; expert += kThreads) {
    if (ranks[expert] >= bound) short_list[atomicAdd(listed, 1)] = uvec2(ranks[expert], expert);
  }
  barrier();
  for (int at = thread, end = listed; at < end; at += kThreads) {
    uvec2 own = short_list[at];
    int ahead = 0;
    for (int other = 0; other < end; ++other) {
      uvec2 rival = short_list[other];
      ahead += int(rival.y < own.y ? rival.x >= own.x : rival.x > own.x);
    }
    if (ahead < args.top_k) chosen[ahead] = int(own.y);
  }
  barrier();

  for (int place = thread; place < args.choices; place += kThreads) {
    int expert = args.count;
    float weight = 1;
    if (place < args.top_k) {
      float total = 0;
      for (int other = 0; other < args.top_k; ++other) total += scores[chosen[other]];
      expert = chosen[place];
      weight = args.renormalize != 0 ? scores[expert] / (total + 1.2e-38) : scores[expert];
      weight *= args.scale * value_or(args.expert_factors, expert, 1);
    }
    Ints(args.experts).at[row * args.choices + place] = present[expert] ? expert : kAbsent;
    Floats(args.weights).at[row * args.choices + place] = weight;
  }
}
