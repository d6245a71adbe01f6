#include "engine/speculation/draft_steps.h"

#include <utility>

namespace nibble {
namespace {

class DraftSteps {
 public:
  DraftSteps(ModelRunner& model, const Speculation& speculation, Batch& batch)
      : model_(model),
        speculation_(speculation),
        batch_(batch),
        step_{.tables = batch.step.tables, .pages = batch.step.pages, .pass = Pass::draft} {
    // Pages are copied before anything can write to one that was given up for its copy.
    step_.take_page_moves(batch.step);
  }

  // One step for all: each mask's row gives the draft for its own position.
  void draft_blocks() {
    for (size_t index = 0; index < batch_.chunks.size(); ++index) {
      const Chunk& chunk = batch_.chunks[index];
      if (chunk.drafts == 0) continue;
      add_row(index, chunk.end_position - 1);
      step_.tokens.back() = chunk.sequence->tokens.back();
      step_.add_draft_rows(chunk.drafts);
      for (int draft = 0; draft < chunk.drafts; ++draft) {
        const int row = step_.sequences.back().first_row + 1 + draft;
        step_.tokens[row] = speculation_.mask_token;
        add_output(chunk, draft, row);
      }
    }
    send();
  }

  // A step for each draft, whose row takes the token and the state of the one before.
  void draft_chains() {
    for (int draft = 0, earlier_first = 0;; ++draft) {
      for (size_t index = 0; index < batch_.chunks.size(); ++index) {
        const Chunk& chunk = batch_.chunks[index];
        if (chunk.drafts <= draft) continue;
        const int first_position = chunk.end_position - (speculation_.starts_at_state() ? 2 : 1);
        const int row = add_row(index, first_position + (speculation_.method == DraftMethod::assistant ? 0 : draft));
        if (draft == 0) {
          step_.tokens[row] = chunk.sequence->tokens.back();
          step_.state_rows.push_back(chunk.sequence->drafting.state_row);
        } else {
          const int number = batch_.drafts[chunk.first_draft + draft - 1];
          take_draft(step_, row, number);
          step_.state_rows.push_back(number - earlier_first);
        }
        add_output(chunk, draft, row);
      }
      if (step_.tokens.empty()) return;
      earlier_first = step_.first_draft;
      send();
    }
  }

  void fill_batch() {
    for (size_t index = 0; index < batch_.chunks.size(); ++index) {
      const Chunk& chunk = batch_.chunks[index];
      const StepSequence& placed = batch_.step.sequences[index];
      for (int draft = 0; draft < chunk.drafts; ++draft) {
        take_draft(batch_.step, placed.yielding_row() + 1 + draft, batch_.drafts[chunk.first_draft + draft]);
      }
    }
  }

 private:
  int add_row(size_t chunk, int position) {
    const auto row = static_cast<int>(step_.tokens.size());
    step_.sequences.push_back({row, 1, position, batch_.step.sequences[chunk].first_table});
    step_.tokens.push_back(0);
    return row;
  }

  void add_output(const Chunk& chunk, int draft, int row) {
    batch_.drafts[chunk.first_draft + draft] = step_.first_draft + static_cast<int>(step_.output_rows.size());
    step_.output_rows.push_back(row);
  }

  void take_draft(Step& step, int row, int number) {
    if (model_.asynchronous()) {
      step.feeds.push_back({row, number, 1});
    } else {
      step.tokens[row] = model_.drafts()[number];
    }
  }

  void send() {
    model_.forward(step_);
    step_ = {.tables = std::move(step_.tables),
             .pages = std::move(step_.pages),
             .pass = Pass::draft,
             .first_draft = step_.first_draft + static_cast<int>(step_.output_rows.size())};
  }

  ModelRunner& model_;
  const Speculation& speculation_;
  Batch& batch_;
  Step step_;
};

}  // namespace

void run_drafter(ModelRunner& model, const Speculation& speculation, Batch& batch) {
  DraftSteps steps(model, speculation, batch);
  if (speculation.method == DraftMethod::dflash) {
    steps.draft_blocks();
  } else {
    steps.draft_chains();
  }
  steps.fill_batch();
}

Step following_step(const Batch& batch) {
  const Step& before = batch.step;
  Step step{.tokens = std::vector<int32_t>(before.tokens.size()),
            .sequences = before.sequences,
            .tables = before.tables,
            .pages = before.pages,
            .pass = Pass::follow};
  int outputs = 0;
  for (size_t index = 0; index < batch.chunks.size(); ++index) {
    const Chunk& chunk = batch.chunks[index];
    const StepSequence& placed = step.sequences[index];
    const std::vector<int32_t>& tokens = chunk.sequence->tokens;
    for (int row = 0; row < placed.rows && placed.first_position + row + 1 < std::ssize(tokens); ++row) {
      step.tokens[placed.first_row + row] = tokens[placed.first_position + row + 1];
    }
    outputs += chunk.outputs + chunk.drafts;
    if (chunk.open && !chunk.sequence->done) {
      step.feeds.push_back({placed.yielding_row(), outputs - 1});
    }
  }
  return step;
}

}  // namespace nibble
