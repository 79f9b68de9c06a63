#include "guide/sizes.h"

#include "base/json.h"
#include "base/numbers.h"

namespace shardkeep {
namespace {

void collect_sizes(const Json& object, const std::string& prefix, Sizes& sizes) {
  for (const auto& [key, value] : object.items()) {
    if (value.is_object()) collect_sizes(value, prefix + key + ".", sizes);
    if (value.is_boolean()) sizes[prefix + key] = value.get<bool>() ? 1 : 0;
    if (value.is_number_integer()) sizes[prefix + key] = value.get<int64_t>();
  }
}

bool is_true(const Evaluated& operand) { return operand.value.value_or(0) != 0; }

class Evaluator {
 public:
  Evaluator(std::string_view text, const SizeLookup& lookup)
      : text_(text), rest_(text), lookup_(lookup) {}

  Evaluated run() && {
    constexpr size_t kLongest = 500;  // It also bounds the recursion.
    if (text_.size() > kLongest) fail(Fault::kInvalid, "an expression is too long");
    Evaluated result = alternatives();
    if (!peek().empty()) refuse();
    return result;
  }

 private:
  [[noreturn]] void refuse() const { fail(Fault::kInvalid, "{} is no expression", quote(text_)); }

  std::string_view peek() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t"), rest_.size()));
    size_t size = 0;
    while (size < rest_.size() && (std::isalnum(static_cast<unsigned char>(rest_[size])) != 0 ||
                                   rest_[size] == '_' || rest_[size] == '.')) {
      ++size;
    }
    if (size == 0) size = rest_.starts_with("==") || rest_.starts_with("!=") ? 2 : 1;
    return rest_.substr(0, size);
  }

  bool take(std::string_view token) {
    if (peek() != token) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  Evaluated alternatives() {
    Evaluated left = conjunction();
    while (take("or")) {
      Evaluated right = conjunction();
      if (is_true(left)) continue;
      if (!left.value && !right.value) right.lacking = left.lacking + " or " + right.lacking;
      left = std::move(right);
    }
    return left;
  }

  Evaluated conjunction() {
    Evaluated left = comparison();
    while (take("and")) {
      Evaluated right = comparison();
      if (is_true(left)) left = std::move(right);
    }
    return left;
  }

  Evaluated comparison() {
    if (take("not")) return {is_true(comparison()) ? 0 : 1};
    Evaluated left = sum();
    const bool equal = take("==");
    if (!equal && !take("!=")) return left;
    return {(left.value == sum().value) == equal ? 1 : 0};
  }

  template <typename Combine>
  static void apply(Evaluated& left, Evaluated right, const Combine& combine) {
    if (left.value && right.value) left.value = combine(*left.value, *right.value);
    if (left.value && !right.value) left = std::move(right);
  }

  Evaluated sum() {
    for (Evaluated left = product();;) {
      const bool adds = take("+");
      if (!adds && !take("-")) return left;
      apply(left, product(),
            [&](int64_t a, int64_t b) { return checked_add(a, checked_mul(b, adds ? 1 : -1)); });
    }
  }

  Evaluated product() {
    for (Evaluated left = operand();;) {
      const bool multiplies = take("*");
      const bool divides = !multiplies && take("/");
      if (!multiplies && !divides && !take("%")) return left;
      apply(left, operand(), [&](int64_t a, int64_t b) {
        if (multiplies) return checked_mul(a, b);
        // PaddleNLP's configs give -1 as the size of an axis that is not used.
        if (b == -1 && !divides) return int64_t{0};
        if (b > 0 && !divides) return (a % b) + (a % b < 0 ? b : 0);
        if (b <= 0 || a % b != 0)
          fail(Fault::kInvalid, "in {}, {} does not divide {}", quote(text_), b, a);
        return a / b;
      });
    }
  }

  Evaluated operand() {
    if (take("(")) {
      Evaluated inner = alternatives();
      if (!take(")")) refuse();
      return inner;
    }
    if (take("-")) {
      Evaluated negated{-1};
      apply(negated, operand(), checked_mul);
      return negated;
    }
    const std::string token(peek());
    rest_.remove_prefix(token.size());
    if (const auto number = parse_digits(token)) return {number};
    if (token == "true" || token == "false") return {token == "true" ? 1 : 0};
    if (token.empty() || token == "or" || token == "and" ||
        (std::isalpha(static_cast<unsigned char>(token[0])) == 0 && token[0] != '_')) {
      refuse();
    }
    return token == "has" && take("(") ? has() : lookup_(token);
  }

  Evaluated has() {
    const size_t size = rest_.find(')');
    if (size == std::string_view::npos || rest_.find_first_of(" \t") < size) refuse();
    const std::string pattern(rest_.substr(0, size));
    rest_.remove_prefix(size + 1);
    return lookup_(std::string(kHasCall) + pattern);
  }

  std::string_view text_;
  std::string_view rest_;
  const SizeLookup& lookup_;
};

}  // namespace

Sizes sizes_in(std::string_view json, std::string_view origin) {
  Sizes sizes;
  interpreting(origin, [&] {
    const Json object = parse_json(json);
    if (!object.is_object()) fail(Fault::kDamaged, "it is no JSON object");
    collect_sizes(object, "", sizes);
    const bool is_megatrons =
        object.contains("padded_vocab_size") || object.contains("make_vocab_size_divisible_by");
    if (is_megatrons && !object.contains("model_type")) forget_megatrons_vocabulary(sizes);
  });
  return sizes;
}

Evaluated evaluate(std::string_view expression, const SizeLookup& lookup) {
  return Evaluator(expression, lookup).run();
}

}  // namespace shardkeep
