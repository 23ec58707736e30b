#include "kv/prefix_tree.h"

#include <algorithm>
#include <iterator>

namespace overspill {
namespace {

std::vector<Token> page_of_tokens(std::span<const Token> tokens, std::size_t first) {
  const auto own = tokens.subspan(first, std::min(kTokensPerPage, tokens.size() - first));
  return {own.begin(), own.end()};
}

}  // namespace

std::pair<PrefixTree::Nodes::iterator, std::size_t> PrefixTree::closest(
    const Children& children, const std::vector<Token>& tokens) {
  std::pair<Nodes::iterator, std::size_t> best;
  const auto consider = [&](Children::const_iterator child) {
    const std::size_t shared = std::ranges::mismatch(tokens, child->first).in1 - tokens.begin();
    if (shared > best.second) best = {child->second, shared};
  };
  const auto after = children.lower_bound(tokens);
  if (after != children.end()) consider(after);
  if (after != children.begin()) consider(std::prev(after));
  return best;
}

PrefixTree::Match PrefixTree::find(std::span<const Token> tokens) {
  Match match;
  std::vector<Nodes::iterator> path;
  while (match.length == path.size() * kTokensPerPage) {
    const auto [node, shared] = closest(path.empty() ? roots_ : path.back()->children,
                                        page_of_tokens(tokens, match.length));
    if (shared == 0) break;
    path.push_back(node);
    match.pages.push_back(node->page);
    match.length += shared;
  }
  touch(path);
  return match;
}

void PrefixTree::insert(std::span<const Token> tokens, std::span<const KvPageId> pages) {
  std::vector<Nodes::iterator> path;
  for (std::size_t first = 0; first < tokens.size(); first += kTokensPerPage) {
    Children& children = path.empty() ? roots_ : path.back()->children;
    const std::vector<Token> own = page_of_tokens(tokens, first);
    auto [node, shared] = closest(children, own);
    if (shared < own.size()) {
      const KvPageId page = pages[path.size()];
      node = nodes_.insert(nodes_.end(), {page, &children, own, {}});
      children.emplace(own, node);
      pages_.keep(page);
    }
    path.push_back(node);
  }
  touch(path);
}

void PrefixTree::touch(const std::vector<Nodes::iterator>& path) {
  for (std::size_t i = path.size(); i-- > 0;) nodes_.splice(nodes_.end(), nodes_, path[i]);
}

void PrefixTree::trim_to(std::size_t pages) {
  for (; nodes_.size() > pages; nodes_.pop_front()) {
    const Node& leaf = nodes_.front();
    leaf.siblings->erase(leaf.tokens);
    pages_.stop_keeping(leaf.page);
  }
}

}  // namespace overspill
