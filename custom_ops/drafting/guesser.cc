#include "drafting/guesser.h"

#include <queue>
#include <tuple>

namespace predictor::drafting {
namespace {

// The end of the prompt is remembered with the answer, so that an answer's first tokens can be matched.
constexpr int kAnswerLead = 8;
constexpr float kLeastConfidence = 1e-3f;

}  // namespace

Guesser::Guesser(Memory& memory, Calibration* calibrations, const TextIndex* const* references,
                 int reference_count, const int32_t* prompt, int prompt_count)
    : memory_(memory),
      calibrations_(calibrations),
      text_(references, reference_count, prompt, prompt_count),
      nodes_(1) {
  Place& place = nodes_[0].place;
  for (int i = std::max(0, prompt_count - Context::kLength); i < prompt_count; ++i) {
    place.context = place.context.Then(prompt[i]);
  }
  if (reference_count > 0) place.cursor = {1, 4, 0};
}

Calibration& Guesser::Gather(const Place& place, const ModelGuesses& model) {
  Calibration& calibration = calibrations_[!model.top.empty()];
  GatherCandidates(place, text_, memory_, model, candidates_);
  calibration.Score(candidates_);
  return calibration;
}

void Guesser::Commit(const int32_t* tokens, int count) {
  static const ModelGuesses kNone;
  Place place = nodes_[0].place;
  verified_ = place.context;
  const Node* node = &nodes_[0];  // null once the tokens leave the tree
  for (const int32_t* token = tokens; token != tokens + count; ++token) {
    Gather(place, node ? node->model : kNone).Learn(candidates_, *token);
    place = Advance(place, text_, candidates_, *token);
    const bool was_listed = std::any_of(candidates_.begin(), candidates_.end(),
                                        [&](const Candidate& one) { return one.token == *token; });
    place.recall += 0.125f * (was_listed - place.recall);
    text_.Append(*token);
    if (!node) continue;
    const auto child = std::find_if(node->children.begin(), node->children.end(),
                                    [&](const Child& one) { return one.token == *token && one.id > 0; });
    node = child == node->children.end() ? nullptr : &nodes_[child->id];
  }
  nodes_.assign(1, {});
  nodes_[0].place = place;
}

void Guesser::Learn(const int32_t* tokens, const int32_t* parents, int count, const Guess* guesses,
                    int width) {
  std::vector<Context> contexts{verified_};
  for (int i = 0; i < count; ++i) contexts.push_back(contexts[parents[i] + 1].Then(tokens[i]));
  for (const Context& context : contexts) memory_.Prefetch(context);
  for (int row = count; row >= 0; --row) memory_.Learn(contexts[row], guesses + row * width, width);
}

void Guesser::Inform(int id, ModelGuesses model) {
  nodes_.at(id).model = std::move(model);
  nodes_[id].is_expanded = false;
}

void Guesser::Expand(int id) {
  Node& node = nodes_[id];
  if (node.is_expanded) return;
  Gather(node.place, node.model);
  std::vector<Child> children;
  node.matches.clear();
  for (const Candidate& candidate : candidates_) {
    if (candidate.length > 0) node.matches.push_back(candidate);
    if (candidate.probability < kLeastConfidence) continue;
    children.push_back({candidate.token, candidate.source, candidate.probability, 0});
    for (const Child& known : node.children) {
      if (known.token == candidate.token) children.back().id = known.id;
    }
  }
  std::sort(children.begin(), children.end(), [](const Child& a, const Child& b) {
    return std::tie(b.confidence, a.token) < std::tie(a.confidence, b.token);
  });
  node.children = std::move(children);
  node.is_expanded = true;
}

int Guesser::NodeOf(int parent, int rank) {
  if (nodes_[parent].children[rank].id == 0) {
    Node node;
    node.place =
        Advance(nodes_[parent].place, text_, nodes_[parent].matches, nodes_[parent].children[rank].token);
    nodes_[parent].children[rank].id = static_cast<int>(nodes_.size());
    nodes_.push_back(std::move(node));
  }
  return nodes_[parent].children[rank].id;
}

int Guesser::Grow(int limit, float least_probability, float least_confidence, bool is_chain, DraftNode* out) {
  // A node's next child is offered only once the one before it is taken, so the queue stays small.
  struct Offer {
    float probability, parent_probability;
    int parent_index, parent_id, rank;

    bool operator<(const Offer& other) const { return probability < other.probability; }
  };
  std::priority_queue<Offer> offers;
  auto offer = [&](float parent_probability, int parent_index, int parent_id, int rank) {
    const std::vector<Child>& children = nodes_[parent_id].children;
    if (rank >= static_cast<int>(children.size()) || children[rank].confidence < least_confidence) return;
    const float probability = parent_probability * children[rank].confidence;
    if (probability >= least_probability)
      offers.push({probability, parent_probability, parent_index, parent_id, rank});
  };
  auto take = [&](float probability, int index, int id) {
    Expand(id);
    const Node& node = nodes_[id];
    out[index + 1].id = id;
    out[index + 1].doubt =
        node.model.top.empty() ? 1 - (node.children.empty() ? 0 : node.children[0].confidence) : 0;
    offer(probability, index, id, 0);
  };

  out[0] = {};
  take(1, -1, 0);
  int count = 0;
  for (; count < limit && !offers.empty(); ++count) {
    const Offer best = offers.top();
    offers.pop();
    const int id = NodeOf(best.parent_id, best.rank);
    const std::vector<Child>& siblings = nodes_[best.parent_id].children;
    DraftNode& node = out[count + 1];
    node.token = siblings[best.rank].token;
    node.parent = best.parent_index;
    node.confidence = siblings[best.rank].confidence;
    node.margin =
        std::log(siblings[0].confidence / (siblings.size() > 1 ? siblings[1].confidence : kLeastConfidence));
    node.source = static_cast<int>(siblings[best.rank].source);
    if (!is_chain) offer(best.parent_probability, best.parent_index, best.parent_id, best.rank + 1);
    take(best.probability, count, id);
  }
  return count;
}

void Guesser::RememberAnswer() {
  const int first = std::max(text_.prompt_start(), text_.answer_start() - kAnswerLead);
  memory_.AddAnswer(text_.From(first), text_.size() - first);
}

}  // namespace predictor::drafting
