#include "engine/ranks/stage_link.h"

#include "engine/ranks/message.h"

namespace nibble {

StageLink::StageLink(Communicator& world, const RankGrid& grid, const StageProgram& program)
    : world_(world), grid_(grid), taken_(program.taken), given_(program.given) {}

void StageLink::start(const Step& step) {
  const auto send = [&](const Step& whole) { send_to_earlier_stages(marked(serialize(whole), MessageKind::step)); };
  if (!unstarted_.moves_pages()) return send(step);
  Step whole = step;
  whole.take_page_moves(unstarted_);
  send(whole);
}

void StageLink::note_unstarted(const Step& step) {
  if (step.moves_pages()) unstarted_ = step;
}

void StageLink::dismiss() {
  send_to_earlier_stages({});
  world_.flush();
}

// The first stage is the one that is waiting.
void StageLink::send_to_earlier_stages(const Bytes& message) {
  for (int rank = grid_.size() - 1; rank >= grid_.stage_ranks; --rank) world_.send(rank, message);
}

// Rank 0 follows a step from stage to stage, so that it can name the one that stops.
void StageLink::take(Executable& executable) {
  for (int stage = 0; world_.rank() == 0 && stage < stage_ - 1; ++stage) await(stage);
  for (const Handoff& handoff : taken_) {
    const Bytes rows = await(stage_ - 1);
    executable.write(handoff.buffer, handoff.width,
                     {reinterpret_cast<const float*>(rows.data()), rows.size() / sizeof(float)});
  }
}

void StageLink::give(Executable& executable) {
  for (const Handoff& handoff : given_) {
    const std::vector<float> rows = executable.read(handoff.buffer, handoff.width);
    const auto bytes = std::as_bytes(std::span(rows));
    world_.send(grid_.rank_at(stage_ + 1, index_), {bytes.begin(), bytes.end()});
  }
  if (index_ == 0 && stage_ < grid_.stages - 2) world_.send(0, {});
  world_.flush();
}

Bytes StageLink::await(int stage) {
  awaited_ = stage;
  try {
    Bytes message = world_.receive(grid_.rank_at(stage, index_));
    awaited_ = kAbsent;
    return message;
  } catch (const RankLost& lost) {
    throw RankFailure(fmt::format("stage {} has stopped, and {}", stage, lost.what()));
  }
}

}  // namespace nibble
