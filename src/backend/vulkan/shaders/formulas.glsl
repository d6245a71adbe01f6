// backend/formulas.h for shaders. Vulkan promises little of sin, cos, tanh, or log near 1, so those are our own.

// Activation, in its order.
const int kSilu = 0;
const int kGeluTanh = 1;
const int kClampedSwish = 2;
const int kRelu = 3;
const int kGelu = 4;
const int kPlainGeluTanh = 6;

float sigmoid(float x) { return 1 / (1 + exp(x < -80 ? 80 : -x)); }

float log_one_plus(float x) {
  if (x < -0.4 || x > 1) return log(1 + x);
  float s = x / (2 + x);
  float t = s * s;
  return 2 * s * (1 + t * (1. / 3 + t * (1. / 5 + t * (1. / 7 + t * (1. / 9 + t * (1. / 11 + t * (1. / 13)))))));
}

float exp_minus_one(float x) {
  if (abs(x) > 0.5) return exp(x) - 1;
  float tail = 1. / 120 + x * (1. / 720 + x * (1. / 5040 + x / 40320));
  return x + x * x * (1. / 2 + x * (1. / 6 + x * (1. / 24 + x * tail)));
}

float softplus(float x) { return x > 20 ? x : log_one_plus(exp(x)); }

float hyperbolic_tangent(float x) {
  float grown = exp_minus_one(x > 20 ? 40 : 2 * x);
  return grown / (grown + 2);
}

float capped(float logit, float cap) { return cap == 0 ? logit : cap * hyperbolic_tangent(logit / cap); }

// The normal distribution's, by formula 7.1.26 of Abramowitz and Stegun.
float normal_cdf(float x) {
  float t = 1 / (1 + 0.23164189 * abs(x));
  float series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
  float tail = 0.5 * series * exp(-0.5 * x * x);
  return x < 0 ? tail : 1 - tail;
}

// Comparisons let a NaN through, where min and max might not.
float activate(int activation, float gate, float up) {
  if (activation == kNoActivation) return gate;
  if (activation == kPlainGeluTanh) {
    activation = kGeluTanh;
    up = 1;
  }
  if (activation <= kClampedSwish) {
    float slope = activation == kGeluTanh ? 1.5957691216 * (1 + 0.044715 * gate * gate) : 1;
    if (activation == kClampedSwish) {
      slope = 1.702;
      gate = gate > 7 ? 7 : gate;
      up = (abs(up) > 7 ? 7 * sign(up) : up) + 1;
    }
    return gate * sigmoid(slope * gate) * up;
  }
  if (activation == kRelu) return (gate < 0 ? 0 : gate) * up;
  return activation == kGelu ? gate * normal_cdf(gate) : hyperbolic_tangent(gate);
}

// The angle is reduced in integers, as a fraction of a turn, since it may be a million radians.
vec2 cos_and_sin(float angle) {
  const uint64_t kTurnsInRadian = 0x28BE60DB9391054AUL;  // times 2^64
  uint bits = floatBitsToUint(angle);
  int shift = 150 - int(bits >> 23 & 255u);
  uint64_t unit = shift >= 0 ? kTurnsInRadian >> min(shift, 63) : kTurnsInRadian << min(-shift, 63);
  uint turns = uint(unit * uint64_t(bits & 0x7FFFFFu | 0x800000u) >> 32);
  if (angle < 0) turns = -turns;
  uint quadrant = (turns + 0x20000000u) >> 30;
  float x = float(int(turns - (quadrant << 30))) * (6.283185307179586 / 4294967296.0);
  float t = x * x;
  vec2 point = vec2(1 - t * (1. / 2 - t * (1. / 24 - t * (1. / 720 - t / 40320))),
                    x - x * t * (1. / 6 - t * (1. / 120 - t * (1. / 5040 - t / 362880))));
  if ((quadrant & 1u) != 0) point = vec2(-point.y, point.x);
  return quadrant >= 2 ? -point : point;
}

// The factor of a run's element `from` in its rotated element `to`.
float rotation_factor(RotationView rotation, int from, int to) {
  float hadamard = (1 - 2 * (bitCount(from & to) & 1)) * inversesqrt(float(rotation.size));
  return value_or(rotation.matrix, from * rotation.size + to, hadamard);
}
