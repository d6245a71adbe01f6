#version 460
// Finds the best token in a part of one row of logits, and caps them in place.
#include "common.glsl"
#include "formulas.glsl"
#include "tokens.glsl"

PUSHED(BestArgs, logits)

void main() {
  int row = workgroup().y;
  Floats logits = Floats(args.logits + Address(row) * args.tokens * 4);
  uvec2 best = uvec2(0);
  for (int token = workgroup().x * kThreads + thread_index(); token < args.tokens; token += kLogitParts * kThreads) {
    float logit = logits.at[token];
    if (args.cap != 0) logits.at[token] = logit = capped(logit, args.cap);
    best = better(best, is_finite(logit) ? candidate(args.first_token + token, logit) : uvec2(kNotFinite));
  }
  best = workgroup_best(best);
  BestToken found = BestToken(token_of(best), from_sort_key(best.x));
  if (best.x == 0) found = BestToken(0, kLowest);
  if (best.x == kNotFinite) found = BestToken(kNonFiniteLogits, 0);
  for (int rank = thread_index(); rank < args.ranks; rank += kThreads) {
    BestTokens(args.best).at[(row * args.ranks + rank) * kLogitParts + workgroup().x] =
        rank == args.rank ? found : BestToken(0, 0);
  }
}
