#include "decoder.h"

#include <algorithm>

namespace simulator {
namespace {

bool is_branch(const Statement& s) { return s.opcode == "bra" || s.opcode == "bra.uni"; }

bool writes_first_operand(const Statement& s) {
  return s.guard.empty() && s.operands.size() > 1 && !s.operands[0].is_address && !s.opcode.starts_with("bar");
}

}  // namespace

Decoder::Decoder(const Module& module, const Entry& entry) : entry_(entry) {
  kernel_.bounds = entry.bounds;
  place_variables(module);
  assign_slots();
}

void Decoder::place_variables(const Module& module) {
  auto place = [&](const Variable& v, u32& end) {
    const u32 offset = symbols_[v.name] = round_up(end, v.align);
    end = offset + v.size;
    return offset;
  };
  auto used = [&](const Variable& v) {
    for (const Statement& s : entry_.body)
      for (const Operand& op : s.operands)
        if (op.names[0] == v.name) return true;
    return false;
  };
  for (auto& v : entry_.params) kernel_.params.push_back({place(v, kernel_.param_bytes), v.size});
  for (auto& v : entry_.local) place(v, kernel_.local_bytes);
  u32 end = kSharedBase;
  for (auto& v : entry_.shared) place(v, end);
  for (bool dynamic : {false, true})
    for (auto& v : module.shared)
      if (dynamic == (v.size == 0) && used(v)) place(v, end);
  kernel_.static_shared_bytes = end - kSharedBase;
}

// PTX names thousands of registers. Sharing slots among them keeps a warp's state in the host's cache. A register
// gives its slot back after its last mention, if its first mention writes it and no branch jumps in between the two.
void Decoder::assign_slots() {
  std::vector<std::pair<u32, u32>> branches;  // from, to
  std::vector<std::vector<Register*>> starting(entry_.body.size()), ending(entry_.body.size());
  for (u32 i = 0; i < entry_.body.size(); i++) {
    const Statement& s = *(statement_ = &entry_.body[i]);
    auto mention = [&](Name name, bool written) {
      Register* r = find_register(name);
      if (!r) return;
      if (r->slot == kNoSlot) {
        *r = {r->bytes, i, i, written, 0};
        starting[i].push_back(r);
      }
      r->last = i;
    };
    if (!s.guard.empty()) mention(s.guard, false);
    for (size_t k = s.operands.size(); k--;)  // sources first
      for (Name name : s.operands[k].names) mention(name, k == 0 && writes_first_operand(s));
    if (is_branch(s)) branches.emplace_back(i, branch_target());
  }
  auto is_temporary = [&](const Register& r) {
    for (auto [from, to] : branches)
      if (to > r.first && to <= r.last && (from < r.first || from > r.last)) return false;
    return r.starts_with_write;
  };
  std::vector<Slot> free_slots[2];  // narrow, wide
  for (u32 i = 0; i < entry_.body.size(); i++) {
    for (Register* r : starting[i]) {
      const bool temporary = is_temporary(*r);
      if (temporary) ending[r->last].push_back(r);
      if (auto& slots = free_slots[r->bytes > 4]; temporary && !slots.empty()) {
        r->slot = slots.back();
        slots.pop_back();
      } else {
        r->slot = allocate(r->bytes);
      }
    }
    for (Register* r : ending[i]) free_slots[r->bytes > 4].push_back(r->slot);
  }
}

Kernel Decoder::finish() && {
  std::vector<u32> pc_of_statement;
  std::vector<std::pair<u32, u32>> branches;  // pc, statement
  for (const Statement& s : entry_.body) {
    statement_ = &s;
    pc_of_statement.push_back(statement_pc_ = kernel_.code.size());
    try {
      decode_statement();
    } catch (const std::exception& e) {
      fail("PTX line ", s.line, ": cannot decode '", s.opcode, "': ", e.what());
    }
    if (is_branch(s)) branches.emplace_back(statement_pc_, branch_target());
  }
  pc_of_statement.push_back(kernel_.code.size());
  for (auto [pc, statement] : branches) kernel_.code[pc].immediate = pc_of_statement[statement];

  Instr& end = kernel_.code.emplace_back();
  end.run = [](Warp&, const Instr&, Mask) { return Step::Exit; };
  end.counted = false;
  kernel_.opcodes.emplace_back("ret");
  return std::move(kernel_);
}

void Decoder::decode_statement() {
  Name rest = statement_->opcode;
  modifiers_.clear();
  for (size_t dot; (dot = rest.rfind('.')) != rest.npos; rest = rest.substr(0, dot))
    modifiers_.insert(modifiers_.begin(), rest.substr(dot + 1));
  name_ = rest;
  for (auto family : {decode_sync, decode_mbarrier, decode_async_copy, decode_memory, decode_move, decode_convert,
                      decode_compare, decode_arithmetic})
    if (kernel_.code.size() == statement_pc_) family(*this);
  if (kernel_.code.size() == statement_pc_) fail("unknown instruction");
  if (!modifiers_.empty()) fail("unknown modifier .", modifiers_[0]);
}

bool Decoder::take(Name modifier) { return std::erase(modifiers_, modifier); }

bool Decoder::take_any(std::initializer_list<Name> modifiers) {
  bool found = false;
  for (Name m : modifiers) found |= take(m);
  return found;
}

Name Decoder::take_type() {
  static constexpr Name kTypes[] = {"f32",    "b32",    "u32",    "s32", "b64", "u64",  "s64",
                                    "pred",   "b16",    "u16",    "s16", "f16", "bf16", "f16x2",
                                    "bf16x2", "e4m3x2", "e2m1x2", "f64", "b8",  "u8",   "s8"};
  const auto it = std::find_first_of(modifiers_.begin(), modifiers_.end(), std::begin(kTypes), std::end(kTypes));
  if (it == modifiers_.end()) return "";
  const Name found = *it;
  modifiers_.erase(it);
  return found;
}

Space Decoder::take_space() {
  if (take("global")) return Space::Global;
  if (take_any({"shared", "shared::cta"})) return Space::Shared;
  if (take("shared::cluster")) return Space::Cluster;
  if (take("local")) return Space::Local;
  return take_any({"param", "param::entry"}) ? Space::Param : Space::Generic;
}

void Decoder::take_ordering() {  // memory here is sequentially consistent, so these change no value
  take_any({"weak", "cta", "cluster", "gpu", "sys"});
  take_any({"relaxed", "acquire", "release", "acq_rel", "sc"});
}

Name Decoder::name_of(size_t operand, size_t element) const {
  return statement_->operands.at(operand).names.at(element);
}

u32 Decoder::branch_target() const {
  for (int scope = statement_->scope; scope >= 0; scope = entry_.scopes[scope].parent) {
    const auto& labels = entry_.scopes[scope].labels;
    if (auto it = labels.find(name_of(0)); it != labels.end()) return it->second;
  }
  fail("unknown label ", name_of(0));
}

Decoder::Register* Decoder::find_register(Name name) {
  const Name family = name.substr(0, name.find_last_not_of("0123456789") + 1);
  for (int index = statement_->scope; index >= 0; index = entry_.scopes[index].parent) {
    const Scope& scope = entry_.scopes[index];
    auto declared = scope.registers.find(name);
    if (declared == scope.registers.end()) {
      declared = scope.register_families.find(family);
      if (declared == scope.register_families.end()) continue;
    }
    return &registers_.try_emplace({index, name}, Register{declared->second}).first->second;
  }
  return nullptr;
}

Slot Decoder::allocate(u32 bytes) { return std::exchange(kernel_.slots, kernel_.slots + (bytes > 4 ? 2 : 1)); }

Slot Decoder::scratch() { return scratch_ == kNoSlot ? scratch_ = allocate(8) : scratch_; }

Slot Decoder::constant(u64 value, u32 bytes) {
  auto [it, fresh] = constants_.try_emplace({value, bytes > 4});
  if (fresh) {
    it->second = allocate(bytes);
    kernel_.constants.emplace_back(it->second, u32(value));
    if (bytes > 4) kernel_.constants.emplace_back(it->second + 1, u32(value >> 32));
  }
  return it->second;
}

Slot Decoder::resolve(Name name, u32 bytes) {
  if (const Register* r = find_register(name)) {
    if (bytes > 4 && r->bytes <= 4) fail(name, " is too narrow");
    return r->slot;
  }
  if (auto literal = parse_literal(name)) return constant(*literal, bytes);
  if (auto it = symbols_.find(name); it != symbols_.end()) return constant(it->second, bytes);
  if (auto special = find_special_register(name); special && bytes <= 4) {
    auto [it, fresh] = specials_.try_emplace(name);
    if (fresh) kernel_.specials.emplace_back(it->second = allocate(4), special);
    return it->second;
  }
  if (name == "WARP_SZ") return constant(kLanes, bytes);
  if (name == "_") return scratch();
  fail("unknown operand ", name);
}

Slot Decoder::slot(size_t operand, u32 bytes, size_t element) {
  if (statement_->operands.at(operand).negated) fail("unexpected '!'");
  return resolve(name_of(operand, element), bytes);
}

std::pair<Slot, bool> Decoder::predicate(size_t operand) {
  return {resolve(name_of(operand), 4), statement_->operands[operand].negated};
}

bool Decoder::is_wide(size_t operand, size_t element) {
  const Register* r = find_register(name_of(operand, element));
  return r && r->bytes > 4;
}

bool Decoder::is_predicate(size_t operand) {
  const Register* r = find_register(name_of(operand));
  return r && r->bytes == kPredicateBytes;
}

u32 Decoder::immediate(size_t operand) const {
  const auto value = parse_literal(name_of(operand));
  if (!value) fail(name_of(operand), " is not a number");
  return *value;
}

Address Decoder::address(size_t operand) {
  const Operand& op = statement_->operands.at(operand);
  if (!op.is_address || op.offset != int32_t(op.offset)) fail("operand ", operand, " is not an address");
  return {slot(operand), int32_t(op.offset), is_wide(operand)};
}

Instr& Decoder::emit(Handler run) {
  Instr in;
  in.run = run;
  if (!statement_->guard.empty()) in.guard = resolve(statement_->guard, 4);
  in.guard_negated = statement_->guard_negated;
  in.counted = kernel_.code.size() == statement_pc_;
  in.line = statement_->line;
  kernel_.opcodes.emplace_back(statement_->opcode);
  return kernel_.code.emplace_back(in);
}

Instr& Decoder::emit(Handler run, std::initializer_list<u32> bytes) {
  if (operand_count() != bytes.size()) fail("wrong number of operands");
  if (is_wide(0) && *bytes.begin() < 8) fail("destination is wider than the type");
  Instr& in = emit(run);
  for (size_t i = 0; i < bytes.size(); i++) {
    if (elements(i) != 1) fail("unexpected vector operand");
    in.r[i] = slot(i, bytes.begin()[i]);
  }
  return in;
}

Kernel decode(const Module& module, Name kernel) {
  const auto it = module.entries.find(kernel);
  if (it == module.entries.end()) fail("no kernel named ", kernel);
  const Entry entry = parse_entry(it->second);
  return Decoder(module, entry).finish();
}

}  // namespace simulator
