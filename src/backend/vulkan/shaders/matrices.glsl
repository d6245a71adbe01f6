// Cooperative matrices of halves, with float sums, in the shape that the device multiplies.
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require

layout(constant_id = 12) const int kM = 16;
layout(constant_id = 13) const int kN = 16;
layout(constant_id = 14) const int kK = 16;

#define Left coopmat<float16_t, gl_ScopeSubgroup, kM, kK, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, kK, kN, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, kM, kN, gl_MatrixUseAccumulator>

const int kByRows = gl_CooperativeMatrixLayoutRowMajor;
const int kByColumns = gl_CooperativeMatrixLayoutColumnMajor;
