// What every shader starts with. There are no descriptors: all memory is reached through addresses.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_EXT_spirv_intrinsics : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_KHR_shader_subgroup_shuffle : require

#pragma use_vulkan_memory_model

#include "args.h"

// SignedZeroInfNanPreserve for 32 bits, without which a driver may lose a NaN on its way to being reported.
spirv_execution_mode(capabilities = [4466], 4461, 32);

// Pipelines have full subgroups of one known size.
layout(local_size_x_id = 0) in;
layout(constant_id = 1) const int kThreads = 64;
layout(constant_id = 2) const int kSubgroup = 32;
layout(constant_id = 15) const int kSoftware = 0;
const int kSubgroups = kThreads / kSubgroup;

const int kAbsent = -1;
const int kNonFiniteLogits = -1;
const int kPageTokens = 16;
const float kLowest = -3e38;

#define ARRAY(Name, Element, alignment) \
  layout(buffer_reference, std430, buffer_reference_align = alignment) buffer Name { Element at[]; }
// For memory that threads of one workgroup write and read in turn, with share_memory() between.
#define SHARED_ARRAY(Name, Element, alignment) \
  layout(buffer_reference, std430, buffer_reference_align = alignment) workgroupcoherent buffer Name { Element at[]; }
// `present` is an address among the arguments that is never null.
#define PUSHED(Args, present)                                  \
  layout(push_constant, std430) uniform Pushed { Args args; }; \
  Address any_address() { return args.present; }

ARRAY(Floats, float, 4);
ARRAY(Float4s, vec4, 16);
ARRAY(Ints, int, 4);
ARRAY(Words, uint, 4);
ARRAY(Word2s, uvec2, 8);
ARRAY(Word4s, uvec4, 16);
ARRAY(Addresses, Address, 8);
ARRAY(RowViews, RowView, 4);
ARRAY(Matrices, MatrixView, 8);

// Unlike gl_LocalInvocationIndex, this is sure to number a subgroup's lanes in order.
int thread_index() { return int(gl_SubgroupID) * kSubgroup + int(gl_SubgroupInvocationID); }

ivec3 workgroup() { return ivec3(gl_WorkGroupID); }

void share_memory() {
  controlBarrier(gl_ScopeWorkgroup, gl_ScopeWorkgroup, gl_StorageSemanticsBuffer | gl_StorageSemanticsShared,
                 gl_SemanticsAcquireRelease);
}

int divide_up(int value, int divisor) { return (value + divisor - 1) / divisor; }

Address any_address();

// Lavapipe runs the uniform loads of short branches that are not taken, so there a null array must load something else.
int word_or(Address words, int index, int otherwise) {
  if (kSoftware == 0) return words == 0 ? otherwise : Ints(words).at[index];
  int word = Ints(words == 0 ? any_address() : words).at[words == 0 ? 0 : index];
  return words == 0 ? otherwise : word;
}

float value_or(Address values, int index, float otherwise) {
  return intBitsToFloat(word_or(values, index, floatBitsToInt(otherwise)));
}

int mapped(Address map, int index) { return word_or(map, index, index); }

bool is_finite(float value) { return (floatBitsToUint(value) & 0x7F800000u) != 0x7F800000u; }

// Is larger for a larger value, and never 0 for a finite one.
uint sort_key(float value) {
  uint bits = floatBitsToUint(value);
  return bits > 0x80000000u ? ~bits : bits | 0x80000000u;
}

float from_sort_key(uint key) { return uintBitsToFloat(key >= 0x80000000u ? key & 0x7FFFFFFFu : ~key); }

// The power of two that brings `peak` to about 2^exponent.
float lift_to(int exponent, float peak) {
  int own = int(floatBitsToUint(peak) >> 23 & 255u) - 127;
  return uintBitsToFloat(uint(127 + clamp(exponent - own, -100, 60)) << 23);
}

uvec4 to_halves(mat2x4 values) {
  return uvec4(packHalf2x16(values[0].xy), packHalf2x16(values[0].zw), packHalf2x16(values[1].xy),
               packHalf2x16(values[1].zw));
}

vec4 from_halves(uvec2 words) { return vec4(unpackHalf2x16(words.x), unpackHalf2x16(words.y)); }

vec4 from_bf16(uvec2 words) {
  return uintBitsToFloat(uvec4(words.x << 16, words.x & 0xFFFF0000u, words.y << 16, words.y & 0xFFFF0000u));
}

// Gives 1/256 of each value, as the bits are read as halves.
vec4 from_e4m3(uint word) {
  uint even = (word & 0x007F007Fu) << 7 | (word & 0x00800080u) << 8;
  uint odd = (word & 0x7F007F00u) >> 1 | word & 0x80008000u;
  return from_halves(uvec2(even, odd)).xzyw;
}

// These give every thread the whole workgroup's result, and add in a fixed order.
shared uint subgroup_results[kSubgroups];

void publish(uint result) {
  barrier();
  if (subgroupElect()) subgroup_results[gl_SubgroupID] = result;
  barrier();
}

float workgroup_sum(float value) {
  value = subgroupAdd(value);
  if (kSubgroups == 1) return value;
  publish(floatBitsToUint(value));
  value = 0;
  for (uint at = gl_SubgroupInvocationID; at < kSubgroups; at += kSubgroup) {
    value += uintBitsToFloat(subgroup_results[at]);
  }
  return subgroupAdd(value);
}

uint workgroup_max(uint value) {
  value = subgroupMax(value);
  if (kSubgroups == 1) return value;
  publish(value);
  for (uint at = gl_SubgroupInvocationID; at < kSubgroups; at += kSubgroup) value = max(value, subgroup_results[at]);
  return subgroupMax(value);
}

// Of values that are not negative.
float workgroup_peak(float size) { return uintBitsToFloat(workgroup_max(floatBitsToUint(size))); }
