#version 460
// Prepares the heads of a row for attention. Queries go to scratch memory, and keys and values to their page.
#include "common.glsl"
#include "formulas.glsl"
#include "attention.glsl"

const int kMaxFours = 576 / 4;
shared vec4 fours[kSubgroups * kMaxFours];

#include "heads.glsl"

void write_query(int row, int position, int head, int start) {
  float factor = query_factor(position);
  int query = query_number(row, head);
  if (args.query_scales != 0) {
    float lift = lift_to(10, head_peak(start));
    if (subgroupElect()) Floats(args.query_scales).at[scale_place(kv_head_of(head), query)] = factor / lift;
    factor = lift;
  }
  for (int four = int(gl_SubgroupInvocationID); four < layer.stride / 4; four += kSubgroup) {
    vec4 values = fours[start + four] * factor;
    int place = query_place(kv_head_of(head), query, 4 * four) / 4;
    if (args.query_scales == 0) {
      Float4s(args.queries).at[place] = values;
    } else {
      Word2s(args.queries).at[place] = uvec2(packHalf2x16(values.xy), packHalf2x16(values.zw));
    }
  }
}

void main() {
  layer = AttentionLayers(args.layer).at[0];
  int row = workgroup().y;
  int head = workgroup().x * kSubgroups + int(gl_SubgroupID);
  int start = int(gl_SubgroupID) * kMaxFours;
  int position = RowViews(args.step.rows).at[row].position;
  bool wanted = head < layer.q_heads + layer.written_heads;
  HeadPages pages = head_pages(row, kv_head_of(head));
  prepare_head(row, position, head, start, wanted);
  if (is_query(head)) {
    write_query(row, position, head, start);
  } else if (wanted) {
    write_cache(pages, position, head, start);
  }
}
