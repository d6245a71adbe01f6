#include "backend/cpu/ops/recurrent.h"

#include <array>
#include <utility>

#include "backend/formulas.h"

namespace nibble::cpu {
namespace {

// One layer's work on one sequence.
class SequenceWork {
 public:
  SequenceWork(const Context& context, const RecurrentOp& op, const Step& step, const StepSequence& sequence,
               int tables, float* convolved)
      : context_(context),
        op_(op),
        step_(step),
        sequence_(sequence),
        state_tables_(sequence.first_table + tables - kStateTables),
        convolved_(convolved) {}

  void convolve(HeadColumns at, int count) const {
    const int taps = math_.taps;
    std::array<std::array<float, kMaxStateKeyDim>, kMaxTaps> history;
    for (int row = 0; row < taps; ++row) {
      std::fill_n(history[row].begin(), count, 0.0F);
      if (sequence_.absorbed == 0) continue;
      for_each_piece(StateTable::before, row, at.channel, count,
                     [&](float* held, int first, int size) { std::copy_n(held, size, &history[row][first]); });
    }
    // Rows for positions before the start hold zeros.
    const auto input = [&](int position) -> const float* {
      if (position < sequence_.first_position) return history[(position + taps) % taps].data();
      return context_.row(op_.projected, row_of(position)) + at.column;
    };
    const float* bias = context_.values(op_.filter_bias);
    for (int position = sequence_.first_position; position < end_; ++position) {
      std::array<const float*, kMaxTaps> inputs{};
      for (int tap = 0; tap < taps; ++tap) inputs[tap] = input(position - (taps - 1) + tap);
      context_.kernels.convolve(inputs.data(), taps, context_.values(op_.filters) + at.channel, math_.channels(),
                                bias == nullptr ? nullptr : bias + at.channel, convolved(position, at), count);
    }
    for (const auto& [table, end] :
         {std::pair(StateTable::after, sequence_.kept_end()), {StateTable::snapshot, sequence_.snapshot_end}}) {
      for (int row = 0; row < taps && end != 0; ++row) {
        const float* kept = input(history_position(taps, row, end));
        for_each_piece(table, row, at.channel, count,
                       [&](float* held, int first, int size) { std::copy_n(kept + first, size, held); });
      }
    }
  }

  void recur(int head, Memory& scratch) const {
    StateChunk chunk;
    chunk.delta = math_.delta();
    chunk.key_stride = layout_.key_stride;
    chunk.tiles = layout_.head_tiles;
    for (int tile = 0; tile < chunk.tiles; ++tile) {
      chunk.state[tile] = block(StateTable::after, head * chunk.tiles + tile);
      if (sequence_.absorbed == 0) {
        std::fill_n(chunk.state[tile], layout_.block_floats(), 0.0F);
      } else if (const float* before = block(StateTable::before, head * chunk.tiles + tile);
                 before != chunk.state[tile]) {
        std::copy_n(before, layout_.block_floats(), chunk.state[tile]);
      }
    }
    for (int first = sequence_.first_position, end = 0; first < end_; first = end) {
      end = std::min(first < sequence_.kept_end() ? sequence_.kept_end() : end_,
                     (first / kChunkTokens + 1) * kChunkTokens);
      // Drafts advance only a copy.
      for (int64_t tile = 0; tile < chunk.tiles && first == sequence_.kept_end(); ++tile) {
        float* copy = scratch.fit<float>(int64_t{chunk.tiles} * layout_.block_floats()) + tile * layout_.block_floats();
        std::copy_n(std::exchange(chunk.state[tile], copy), layout_.block_floats(), copy);
      }
      advance(chunk, head, first, end - first);
      for (int tile = 0; tile < chunk.tiles && end == sequence_.snapshot_end; ++tile) {
        std::copy_n(chunk.state[tile], layout_.block_floats(), block(StateTable::snapshot, head * chunk.tiles + tile));
      }
    }
  }

 private:
  static constexpr int kMinChunkedTokens = 8;

  int row_of(int position) const { return sequence_.first_row + position - sequence_.first_position; }
  float* convolved(int position, HeadColumns at) const {
    return convolved_ + int64_t{row_of(position)} * math_.channels() + at.channel;
  }

  float* block(StateTable table, int index) const {
    const Storage& storage = *context_.storage;
    const int32_t* pages = &step_.pages[step_.tables[state_tables_ + static_cast<int>(table)].start];
    return reinterpret_cast<float*>(
        storage.pool + storage.pool_shape.offset_of(pages, op_.first_block + index, storage.program.state.block_bytes));
  }

  // Calls visit(values, first, size) for the parts of some channels of a row of the history that lie in one block.
  template <class Visit>
  void for_each_piece(StateTable table, int row, int channel, int count, const Visit& visit) const {
    const int floats = layout_.block_floats();
    for (int first = 0, size = 0; first < count; first += size) {
      const int at = row * layout_.channel_stride + channel + first;
      size = std::min(count - first, floats - at % floats);
      visit(block(table, layout_.tiles + at / floats) + at % floats, first, size);
    }
  }

  void advance(StateChunk& chunk, int head, int first, int count) const {
    // The plain path must not depend on where steps begin.
    const bool chunked = context_.precision == Precision::fast && count >= kMinChunkedTokens;
    for (int token = 0; token < (chunked ? kChunkTokens : count); ++token) {
      std::fill_n(chunk.keys[token], chunk.key_stride, 0.0F);
      std::fill_n(chunk.keys[kChunkTokens + token], chunk.key_stride, 0.0F);
      std::fill_n(chunk.values[token], chunk.tiles * kTileColumns, 0.0F);
      chunk.log_decays[token] = chunk.strengths[token] = 0;
      if (token < count) load_token(chunk, token, head, first + token);
    }
    if (chunked) context_.kernels.recur_chunk(chunk);
    for (int token = 0; token < count; ++token) {
      if (!chunked) context_.kernels.recur(chunk, token);
      write_output(chunk.values[token], head, first + token);
    }
  }

  void load_token(StateChunk& chunk, int token, int head, int position) const {
    for (const bool query : {false, true}) {
      const int key_head = head / math_.ratio();
      const float* values = convolved(position, query ? q_columns(math_, key_head) : k_columns(math_, key_head));
      const float factor = unit_factor(math_, context_.kernels.sum_squares(values, math_.key_dim), query);
      context_.normalize(std::nullopt, values, math_.key_dim, factor, chunk.keys[query ? kChunkTokens + token : token]);
    }
    std::copy_n(convolved(position, v_columns(math_, head)), math_.value_dim, chunk.values[token]);
    if (position < sequence_.absorbed) return;
    const StateUpdate update = state_update(math_, context_.row(op_.gates, row_of(position)), head,
                                            context_.values(op_.log_rates)[head], context_.values(op_.step_bias)[head]);
    chunk.log_decays[token] = update.log_decay;
    chunk.strengths[token] = update.strength;
  }

  void write_output(float* y, int head, int position) const {
    const int dims = math_.value_dim;
    if (math_.delta()) {
      context_.normalize(op_.norm, y, dims, 1, y);
    } else {
      const float* v = convolved(position, v_columns(math_, head));
      const float skip = context_.values(op_.skips)[head];
      for (int dim = 0; dim < dims; ++dim) y[dim] += skip * v[dim];
    }
    const float* z = context_.row(op_.projected, row_of(position)) + z_column(math_, head);
    float* output = context_.row(op_.output, row_of(position)) + int64_t{head} * dims;
    if (!math_.sigmoid_gate) return context_.kernels.activate(Activation::silu, z, y, output, dims);
    for (int dim = 0; dim < dims; ++dim) output[dim] = y[dim] * sigmoid(z[dim]);
  }

  const Context& context_;
  const RecurrentOp& op_;
  const RecurrentMath& math_ = op_.math;
  StateLayout layout_{math_};
  const Step& step_;
  const StepSequence& sequence_;
  int end_ = sequence_.first_position + sequence_.rows;
  int state_tables_;
  float* convolved_;
};

}  // namespace

int64_t Recurrent::scratch_bytes(const WorkShape& work, const StepLimits& limits) {
  return int64_t{limits.tokens} * work.recurrent.channels() * int64_t{sizeof(float)};
}

void Recurrent::run(const RecurrentOp& op, const Step& step) {
  const RecurrentMath& math = op.math;
  auto* convolved = convolved_.fit<float>(std::ssize(step.tokens) * math.channels());
  const auto work = [&](int64_t index) {
    return SequenceWork(context_, op, step, step.sequences[index], tables_, convolved);
  };
  const int64_t sequences = std::ssize(step.sequences);
  const int parts = 2 * math.key_heads + math.value_heads;
  const int64_t rows_each = std::ssize(step.tokens) / sequences;
  context_.for_each(sequences * parts, rows_each * math.taps * math.value_dim, [&](int64_t task, int) {
    const auto part = static_cast<int>(task % parts);
    const int key_part = part - math.value_heads;
    if (key_part < 0) return work(task / parts).convolve(v_columns(math, part), math.value_dim);
    work(task / parts).convolve((key_part % 2 == 0 ? q_columns : k_columns)(math, key_part / 2), math.key_dim);
  });
  context_.pool.for_each(sequences * math.value_heads, [&](int64_t task, int thread) {
    work(task / math.value_heads).recur(static_cast<int>(task % math.value_heads), draft_states_[thread]);
  });
}

}  // namespace nibble::cpu
