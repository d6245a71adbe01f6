#version 460
// Penalties, masks, top-k, top-p, min-p, sampling and log-probabilities. A workgroup takes a row, and adds up in a
// fixed order, so that a seed gives the same token in any batch.
#include "common.glsl"
#include "formulas.glsl"
#include "tokens.glsl"

struct LogitEdit {
  int token;
  float bias;
  float repetition_penalty;
  float penalty;
};

struct SampledToken {
  int token;
  float logprob;
  int rank;
};

struct TopLogprob {
  int token;
  float logprob;
};

PUSHED(SampleArgs, best)
ARRAY(RowTasks, RowTask, 4);
ARRAY(LogitEdits, LogitEdit, 4);
ARRAY(SampledTokens, SampledToken, 4);
ARRAY(TopLogprobs, TopLogprob, 4);
SHARED_ARRAY(SharedFloats, float, 4);

const int kTaskWords = 13;  // of which logits_row is the first
const float kMasked = kLowest;

RowTask task;
SharedFloats logits;

shared uint thread_bests[kThreads];
shared int histogram[256];

#define FOR_OWN_TOKENS(token) for (int token = thread_index(); token < args.vocab; token += kThreads)

float allowed_logit(int token) {
  float logit = logits.at[token];
  if (task.first_mask_word == kAbsent) return logit;
  return (Words(args.masks).at[task.first_mask_word + (token >> 5)] >> (token & 31) & 1u) != 0 ? logit : kMasked;
}

// A radix select. The threads' own best give a bound that few logits reach, which spares most of the atomic adds.
uint kth_largest_key(int k) {
  uint own = 0;
  FOR_OWN_TOKENS(token) own = max(own, sort_key(allowed_logit(token)));
  thread_bests[thread_index()] = own;
  barrier();
  int reaching = 0;
  for (int other = 0; other < kThreads; ++other) reaching += int(thread_bests[other] >= own);
  uint bound = workgroup_max(reaching >= k ? own : 0);

  uint prefix = 0;
  for (int shift = 24; shift >= 0; shift -= 8) {
    barrier();
    for (int digit = thread_index(); digit < 256; digit += kThreads) histogram[digit] = 0;
    barrier();
    FOR_OWN_TOKENS(token) {
      uint key = sort_key(allowed_logit(token));
      if (key >= bound && (key ^ prefix) >> shift < 256) atomicAdd(histogram[key >> shift & 255u], 1);
    }
    barrier();
    int digit = 255;
    for (; digit > 0 && histogram[digit] < k; --digit) k -= histogram[digit];
    prefix |= uint(digit) << shift;
  }
  return prefix;
}

uint64_t mix_bits(uint64_t counter) {
  uint64_t bits = counter + 0x9E3779B97F4A7C15UL;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9UL;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBUL;
  return bits ^ bits >> 31;
}

float weight_of(float logit, float best, uint floor) {
  if (sort_key(logit) < floor) return 0;
  return logit == best ? 1 : exp((logit - best) / task.temperature);
}

float own_mass(int first, int stride, float best, uint floor) {
  float mass = 0;
  for (int token = first + thread_index() * stride; token < args.vocab; token += kThreads * stride) {
    mass += weight_of(allowed_logit(token), best, floor);
  }
  return mass;
}

// A thread, with a chance in proportion to its mass: the first to finish a race with exponential times.
int choose_thread(float mass, uint64_t random) {
  float share = min((float(uint(mix_bits(random + thread_index()) >> 32)) + 0.5) / 4294967296.0, 0.9999999);
  return token_of(workgroup_best(candidate(thread_index(), mass > 0 ? mass / -log_one_plus(-share) : -1)));
}

// A draw chooses a thread, and then deals that thread's tokens to them all. Top-p needs no sorting: a token is in the
// nucleus if the likelier ones do not fill it, and one that is not rules out itself and all below it.
int draw(float best) {
  uint floor = sort_key(kMasked) + 1;
  if (task.min_p > 0) floor = max(floor, sort_key(best + task.temperature * min(log_one_plus(task.min_p - 1), 0)));
  if (task.top_k > 0 && task.top_k < args.vocab) floor = max(floor, kth_largest_key(task.top_k));
  uint64_t random = packUint2x32(uvec2(task.random_low, task.random_high));
  float mass = own_mass(0, 1, best, floor);
  float nucleus = workgroup_sum(mass) * task.top_p;
  for (;;) {
    int token = 0;
    for (int stride = 1;; mass = own_mass(token, stride, best, floor)) {
      random = mix_bits(random);
      token += stride * choose_thread(mass, random);
      if (stride >= divide_up(args.vocab - token, kThreads)) break;
      stride *= kThreads;
    }
    if (task.top_p >= 1 || logits.at[token] == best) return token;
    floor = sort_key(logits.at[token]) + 1;
    mass = own_mass(0, 1, best, floor);
    if (!(workgroup_sum(mass) >= nucleus)) return token;
  }
}

// Edits are made in place and then undone, with each keeping the old logit meanwhile.
int choose(uvec2 best) {
  LogitEdits edits = LogitEdits(args.edits);
  int end = task.first_edit + task.edits;
  for (int at = task.first_edit + thread_index(); at < end; at += kThreads) {
    LogitEdit edit = edits.at[at];
    float logit = (edits.at[at].bias = logits.at[edit.token]) + edit.bias;
    logit = logit > 0 ? logit / edit.repetition_penalty : logit * edit.repetition_penalty;
    logits.at[edit.token] = clamp(logit - edit.penalty, -1e30, 1e30);
  }
  share_memory();
  if (task.edits != 0 || task.first_mask_word != kAbsent) {
    best = uvec2(0);
    FOR_OWN_TOKENS(token) best = better(best, candidate(token, allowed_logit(token)));
    best = workgroup_best(best);
  }
  int token = task.temperature == 0 ? token_of(best) : draw(from_sort_key(best.x));
  share_memory();
  for (int at = task.first_edit + thread_index(); at < end; at += kThreads) {
    logits.at[edits.at[at].token] = edits.at[at].bias;
  }
  share_memory();
  return token;
}

// The likeliest tokens come out one by one. Each thread offers its best, and all help the winner to find its next.
SampledToken score(int chosen, float best) {
  float chosen_logit = logits.at[chosen];
  float mass = 0;
  float ahead = 0;
  uvec2 own = uvec2(0);
  FOR_OWN_TOKENS(token) {
    float logit = logits.at[token];
    mass += exp(logit - best);
    ahead += float(logit > chosen_logit);
    own = better(own, candidate(token, logit));
  }
  float log_total = log_one_plus(workgroup_sum(mass) - 1);
  for (int place = 0; place < task.logprobs; ++place) {
    uvec2 winner = workgroup_best(own);
    int owner = token_of(winner) % kThreads;
    uvec2 next = uvec2(0);
    for (int token = owner + thread_index() * kThreads; token < args.vocab; token += kThreads * kThreads) {
      uvec2 rival = candidate(token, logits.at[token]);
      if (beats(winner, rival)) next = better(next, rival);
    }
    next = workgroup_best(next);
    if (thread_index() != owner) continue;
    own = next;
    TopLogprobs(args.top_logprobs).at[task.first_logprob + place] =
        TopLogprob(token_of(winner), from_sort_key(winner.x) - best - log_total);
  }
  return SampledToken(chosen, chosen_logit - best - log_total, 1 + int(workgroup_sum(ahead)));
}

void main() {
  int row = workgroup().x;
  uvec2 best = uvec2(0);
  for (int part = thread_index(); part < args.ranks * kLogitParts; part += kThreads) {
    BestToken theirs = BestTokens(args.best).at[row * args.ranks * kLogitParts + part];
    best = better(best, theirs.token < 0 ? uvec2(kNotFinite) : candidate(int(theirs.token), theirs.logit));
  }
  best = workgroup_best(best);
  bool finite = best.x != kNotFinite;

  if (args.first_draft != 0) {
    if (thread_index() != 0) return;
    int token = finite ? token_of(best) + int(value_or(args.token_offsets, token_of(best), 0)) : 0;
    int number = Ints(args.first_draft).at[0] + row;
    Floats(args.sampled).at[number] = token;
    Ints(args.results).at[number] = token;
    return;
  }

  SampledToken result = SampledToken(finite ? token_of(best) : kNonFiniteLogits, 0, 0);
  if (finite && word_or(args.tasks, row * kTaskWords, kAbsent) != kAbsent) {
    task = RowTasks(args.tasks).at[row];
    logits = SharedFloats(args.logits + Address(task.logits_row) * args.vocab * 4);
    result.token = task.given_token != kAbsent ? task.given_token : choose(best);
    if (task.logprobs != kAbsent) result = score(result.token, from_sort_key(best.x));
  }
  if (thread_index() != 0) return;
  Floats(args.sampled).at[row] = result.token;
  SampledTokens(args.results).at[row] = result;
}
