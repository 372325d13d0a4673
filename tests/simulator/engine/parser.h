// PTX text to a syntax tree. Knows the grammar, not what any instruction means. The tree points into the text.
#pragma once
#include <map>

#include "kernel.h"

namespace simulator {

constexpr u32 kPredicateBytes = 1;

using Name = std::string_view;

struct Operand {
  std::vector<Name> names;  // several for {a, b} and a|p
  bool is_address = false;
  bool negated = false;  // !p
  int64_t offset = 0;    // of [name + offset]
};

struct Statement {
  Name opcode, guard;
  bool guard_negated = false;
  std::vector<Operand> operands;
  u32 scope = 0, line = 0;
};

struct Variable {
  Name name;
  u32 size = 0, align = 1;  // size 0: extern shared
};

struct Scope {
  int parent = -1;
  std::map<Name, u32> registers, register_families;  // to bytes; "%r<12>" is the family "%r"
  std::map<Name, u32> labels;                        // to statement index
};

struct Entry {
  std::vector<Variable> params, shared, local;
  std::vector<Scope> scopes;
  std::vector<Statement> body;
  LaunchBounds bounds;
};

// Entries stay as text until they are needed: a test runs few of a module's kernels.
struct Module {
  struct Source {
    std::string_view text;
    u32 first_line;
  };
  std::map<Name, Source> entries;
  std::vector<Variable> shared;
};

Module parse_module(std::string_view ptx);
Entry parse_entry(const Module::Source&);

// A decimal or hexadecimal integer, or the bits of a 0f or 0d float.
std::optional<u64> parse_literal(std::string_view);

}  // namespace simulator
