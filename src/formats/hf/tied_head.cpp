#include "formats/hf/tied_head.h"

#include "base/json.h"

namespace shardkeep::hf {
namespace {

// What transformers calls the head of nearly every causal language model.
constexpr std::string_view kUsualHead = "model/lm_head.weight";

std::string first_architecture(const Config& config) {
  const OrderedJson names = json_object_in(config.text())
                                .value_or(OrderedJson::object())
                                .value("architectures", OrderedJson());
  return names.is_array() && !names.empty() && names[0].is_string() ? names[0] : "";
}

// Returns 0 if the config has none.
int64_t vocabulary_of(const Config& config) {
  Sizes sizes = config.is_found() ? sizes_in(config.text(), config.path()) : Sizes();
  return sizes[sizes.contains("text_config.vocab_size") ? "text_config.vocab_size" : "vocab_size"];
}

// Other matrices may have as many rows by chance. Higher is likelier, and 0 is impossible.
int likeness_to_embedding(const Entry& entry, int64_t vocabulary) {
  const Dims& shape = entry.spec().shape;
  if (shape.size() != 2 || shape[0] != vocabulary || entry.name == kUsualHead) return 0;
  const auto has = [&](const char* word) { return entry.name.find(word) != std::string::npos; };
  if (has("embed_tokens.") || has("word_embeddings.") || has("wte.")) return 3;
  return (has("emb") || has("shared.")) && !has("pos") ? 2 : 1;
}

// Whether a model of this class scores no tokens.
bool is_headless(std::string_view architecture) {
  return architecture.ends_with("Classification") || architecture.ends_with("QuestionAnswering") ||
         (architecture.ends_with("Model") && !architecture.ends_with("HeadModel") &&
          !architecture.ends_with("HeadsModel"));
}

// Whether the adapter has a tensor for the module of this weight.
bool adapts(const std::vector<Entry>& adapter, std::string_view weight) {
  const size_t begin = weight.find('/') + 1;
  const std::string module =
      fmt::format(".model.{}.", weight.substr(begin, weight.rfind('.') - begin));
  return std::ranges::any_of(
      adapter, [&](const Entry& entry) { return entry.name.find(module) != std::string::npos; });
}

}  // namespace

TiedHead::TiedHead(std::vector<Entry>& base, const std::vector<Entry>& adapter,
                   const Config& config, const Deriver& deriver)
    : vocabulary_(vocabulary_of(config)), architecture_(first_architecture(config)) {
  const auto likeness = [&](const Entry& entry) {
    return likeness_to_embedding(entry, vocabulary_);
  };
  const auto embedding = std::ranges::max_element(base, {}, likeness);
  if (embedding == base.end() || likeness(*embedding) == 0) return;
  embedding_ = embedding->name;
  const bool names_head = adapts(adapter, kUsualHead);
  if (config.forbids_ties() || (!names_head && !adapts(adapter, embedding_))) return;
  Entry head = *embedding;
  head.name = kUsualHead;
  head.tied_to = embedding_;
  if (const auto own = std::ranges::find(base, kUsualHead, &Entry::name); own != base.end()) {
    if (!deriver.are_equal({own->item, head.item})) return;
    base.erase(own);
  } else {
    if (is_headless(architecture_) && !names_head) return;
    is_added_ = true;
    is_named_ =
        names_head || architecture_.ends_with("ForCausalLM") || architecture_ == "GPT2LMHeadModel";
  }
  head_ = head.name;
  base.push_back(std::move(head));
}

Sizes TiedHead::settle(std::vector<Entry>& merged) const {
  Sizes changed;
  if (embedding_.empty()) return changed;
  const Item embedding = std::ranges::find(merged, embedding_, &Entry::name)->item;
  if (embedding.spec->shape[0] != vocabulary_) changed["vocab_size"] = embedding.spec->shape[0];
  if (head_.empty()) return changed;
  const auto head = std::ranges::find(merged, head_, &Entry::name);
  if (head->item.same_as(embedding)) {
    if (is_added_) merged.erase(head);
    return changed;
  }
  if (!is_named_) {
    fail(Fault::kInvalid,
         "the adapter changes {}, but not the head that is tied to it, so the merged model needs "
         "a head of its own. The name of that is not known for {}. Merge into a base that is saved "
         "with tie_word_embeddings set to false",
         quote(embedding_), quote(architecture_));
  }
  changed["tie_word_embeddings"] = 0;
  return changed;
}

}  // namespace shardkeep::hf
