// A candidate is a logit's sort key and its token's complement, so that the first of equal tokens is the better.
// Zeros are none.

ARRAY(BestTokens, BestToken, 4);

const uint kNotFinite = 0xFFFFFFFFu;  // as a key, it beats all others

uvec2 candidate(int token, float logit) { return uvec2(sort_key(logit), ~uint(token)); }
int token_of(uvec2 one) { return int(~one.y); }
bool beats(uvec2 one, uvec2 other) { return one.x > other.x || one.x == other.x && one.y > other.y; }
uvec2 better(uvec2 one, uvec2 other) { return beats(one, other) ? one : other; }

uvec2 workgroup_best(uvec2 own) {
  uint key = workgroup_max(own.x);
  return uvec2(key, workgroup_max(own.x == key ? own.y : 0));
}
