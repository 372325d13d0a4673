#include "parser.h"

#include <algorithm>
#include <charconv>

namespace simulator {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }

bool is_word(char c) {
  return is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || c == '.' || c == '%' ||
         c == '$';
}

class Lexer {
 public:
  Lexer(std::string_view text, u32 line) : text_(text), line_(line) { advance(); }
  bool done() const { return token_.empty(); }
  Name peek() const { return token_; }
  u32 line() const { return line_; }

  Name next() {
    if (done()) fail("PTX ends unexpectedly");
    const Name token = token_;
    advance();
    return token;
  }
  bool accept(Name token) {
    if (token_ != token) return false;
    advance();
    return true;
  }
  void expect(Name token) {
    if (!accept(token)) fail("PTX line ", line_, ": expected '", token, "', found '", token_, "'");
  }
  int64_t integer() {
    const auto value = parse_literal(token_);
    if (!value) fail("PTX line ", line_, ": expected a number, found '", token_, "'");
    advance();
    return *value;
  }
  void skip_line() {
    skip_to("\n");
    advance();
  }
  // Skips through a ';' or a balanced {...}, and returns the text skipped.
  std::string_view skip_declaration() {
    const size_t start = pos_ -= token_.size();
    for (int depth = 0; pos_ < text_.size();) {
      if (at("//")) {
        skip_to("\n");
        continue;
      }
      const char c = text_[pos_++];
      line_ += c == '\n';
      depth += (c == '{') - (c == '}');
      if (depth == 0 && (c == ';' || c == '}')) break;
    }
    const std::string_view skipped = text_.substr(start, pos_ - start);
    advance();
    return skipped;
  }

 private:
  bool at(std::string_view s) const { return text_[pos_] == s[0] && text_.substr(pos_).starts_with(s); }
  void skip_to(std::string_view s) {
    while (pos_ < text_.size() && !at(s)) line_ += text_[pos_++] == '\n';
  }
  void skip_blanks() {
    while (pos_ < text_.size()) {
      if (text_[pos_] <= ' ') {
        line_ += text_[pos_++] == '\n';
      } else if (at("//")) {
        skip_to("\n");
      } else if (at("/*")) {
        skip_to("*/");
        pos_ = std::min(pos_ + 2, text_.size());
      } else {
        return;
      }
    }
  }
  void advance() {
    skip_blanks();
    const size_t start = pos_;
    if (pos_ + 1 < text_.size() && at("-") && is_digit(text_[pos_ + 1])) pos_++;
    while (pos_ < text_.size() && (is_word(text_[pos_]) || at("::"))) pos_ += text_[pos_] == ':' ? 2 : 1;
    if (pos_ == start && pos_ < text_.size()) pos_++;
    token_ = text_.substr(start, pos_ - start);
  }

  std::string_view text_, token_;
  size_t pos_ = 0;
  u32 line_;
};

u32 type_bytes(Name type) {
  if (type == ".pred") return kPredicateBytes;
  if (type.ends_with("x2")) return 4;
  const size_t digits = type.find_first_of("0123456789");
  if (digits == type.npos || type[1] == 'v') fail("unsupported type ", type);
  return parse_literal(type.substr(digits)).value() / 8;
}

Variable parse_variable(Lexer& in) {
  Variable v;
  while (in.peek().starts_with('.')) {
    if (in.accept(".align")) {
      v.align = std::max<u32>(v.align, in.integer());
    } else if (in.accept(".ptr")) {  // what follows describes the pointee
      in.accept(".global");
      if (in.accept(".align")) in.integer();
    } else {
      v.size = type_bytes(in.next());
    }
  }
  v.align = std::max(v.align, v.size);
  v.name = in.next();
  while (in.accept("[")) {
    v.size *= in.peek() == "]" ? 0 : in.integer();
    in.expect("]");
  }
  return v;
}

Dim3 parse_dim(Lexer& in) {
  Dim3 d{u32(in.integer())};
  if (in.accept(",")) d.y = in.integer();
  if (in.accept(",")) d.z = in.integer();
  return d;
}

Operand parse_operand(Lexer& in) {
  Operand op;
  auto parse_names = [&](Name separator) {
    do {
      op.names.push_back(in.next());
    } while (in.accept(separator));
  };
  if (in.accept("{")) {
    parse_names(",");
    in.expect("}");
  } else if (in.accept("[")) {
    op.is_address = true;
    op.names = {in.next()};
    if (in.accept("+")) op.offset = in.integer();
    in.expect("]");
  } else {
    op.negated = in.accept("!");
    parse_names("|");
  }
  return op;
}

void parse_statement(Lexer& in, Entry& entry, u32 scope) {
  Statement s;
  s.scope = scope;
  s.line = in.line();
  if (in.accept("@")) {
    s.guard_negated = in.accept("!");
    s.guard = in.next();
  }
  s.opcode = in.next();
  if (in.accept(":")) {
    entry.scopes[scope].labels[s.opcode] = entry.body.size();
    return;
  }
  if (s.opcode.starts_with("call") || s.opcode == ".param") {
    in.skip_declaration();  // refused when decoded
  } else if (!in.accept(";")) {
    do {
      s.operands.push_back(parse_operand(in));
    } while (in.accept(","));
    in.expect(";");
  }
  entry.body.push_back(std::move(s));
}

void parse_registers(Lexer& in, Scope& scope) {
  const Name fused_type = in.next().substr(4);  // inline asm may write ".reg.b32"
  const u32 bytes = type_bytes(fused_type.empty() ? in.next() : fused_type);
  do {
    const Name name = in.next();
    if (in.accept("<")) {
      in.integer();
      in.expect(">");
      scope.register_families[name] = bytes;
    } else {
      scope.registers[name] = bytes;
    }
  } while (in.accept(","));
}

void parse_scope(Lexer& in, Entry& entry, int parent) {
  const u32 scope = entry.scopes.size();
  entry.scopes.emplace_back().parent = parent;
  while (!in.accept("}")) {
    if (in.accept(";")) continue;
    if (in.accept("{")) {
      parse_scope(in, entry, scope);
    } else if (in.peek() == ".loc") {
      in.skip_line();
    } else if (in.accept(".pragma")) {
      in.skip_declaration();
    } else if (in.accept(".shared")) {
      entry.shared.push_back(parse_variable(in));
    } else if (in.accept(".local")) {
      entry.local.push_back(parse_variable(in));
    } else if (in.peek() == ".reg" || in.peek().starts_with(".reg.")) {
      parse_registers(in, entry.scopes[scope]);
    } else {
      parse_statement(in, entry, scope);
    }
  }
}

}  // namespace

std::optional<u64> parse_literal(std::string_view text) {
  const bool negative = text.starts_with('-');
  text.remove_prefix(negative);
  text.remove_suffix(text.ends_with('U'));
  const bool hex = text.size() > 2 && text[0] == '0' && Name("xXfFdD").find(text[1]) != Name::npos;
  text.remove_prefix(hex ? 2 : 0);
  u64 value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, hex ? 16 : 10);
  if (error != std::errc() || end != text.data() + text.size()) return {};
  return negative ? -value : value;
}

Entry parse_entry(const Module::Source& source) {
  Lexer in(source.text, source.first_line);
  Entry entry;
  in.expect("(");
  while (in.accept(".param")) {
    entry.params.push_back(parse_variable(in));
    in.accept(",");
  }
  in.expect(")");
  while (!in.accept("{")) {
    if (in.accept(".maxntid")) {
      entry.bounds.max_block = parse_dim(in);
    } else if (in.accept(".reqntid")) {
      entry.bounds.required_block = parse_dim(in);
    } else if (in.accept(".reqnctapercluster")) {
      entry.bounds.required_cluster = parse_dim(in);
    } else if (in.accept(".minnctapersm") || in.accept(".maxnreg")) {
      in.integer();
    } else {
      in.expect(".explicitcluster");
    }
  }
  parse_scope(in, entry, -1);
  return entry;
}

Module parse_module(std::string_view ptx) {
  Module module;
  for (Lexer in(ptx, 1); !in.done();) {
    const Name t = in.peek();
    if (t == ".version" || t == ".target" || t == ".address_size" || t == ".file") {
      in.skip_line();
    } else if (t == ".visible" || t == ".extern" || t == ".weak" || t == ";") {
      in.next();
    } else if (in.accept(".shared")) {
      module.shared.push_back(parse_variable(in));
    } else if (in.accept(".entry")) {
      const Name name = in.next();
      const u32 line = in.line();
      module.entries[name] = {in.skip_declaration(), line};
    } else if (t == ".global" || t == ".const" || t == ".func" || t == ".section" || t == ".pragma") {
      in.skip_declaration();  // any use of these is refused when decoded
    } else {
      fail("PTX line ", in.line(), ": unexpected '", t, "'");
    }
  }
  return module;
}

}  // namespace simulator
