#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <span>
#include <vector>

#include "kv/pages.h"

namespace overspill {

using Token = std::int32_t;

// Which pages hold the starts of which texts. It keeps those that were used last.
class PrefixTree {
 public:
  explicit PrefixTree(KvPages& pages) : pages_(pages) {}

  struct Match {
    std::vector<KvPageId> pages;
    std::size_t length = 0;  // The last page may hold other tokens after these.
  };
  Match find(std::span<const Token> tokens);
  // `pages` hold `tokens`. Those whose tokens the tree lacks become kept.
  void insert(std::span<const Token> tokens, std::span<const KvPageId> pages);
  void trim_to(std::size_t pages);
  [[nodiscard]] std::size_t size() const { return nodes_.size(); }

 private:
  struct Node;
  using Nodes = std::list<Node>;
  using Children = std::map<std::vector<Token>, Nodes::iterator>;
  struct Node {
    KvPageId page;
    Children* siblings;
    std::vector<Token> tokens;
    Children children;
  };
  // The child that shares the most with `tokens`, and how many that is.
  static std::pair<Nodes::iterator, std::size_t> closest(const Children& children,
                                                         const std::vector<Token>& tokens);
  void touch(const std::vector<Nodes::iterator>& path);

  KvPages& pages_;
  Children roots_;
  Nodes nodes_;  // By last use. A parent follows its children, so the first is a leaf.
};

}  // namespace overspill
