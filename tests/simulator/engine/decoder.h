// What the instruction families use to turn one Statement into Instrs.
#pragma once
#include "parser.h"

namespace simulator {

class Decoder {
 public:
  Decoder(const Module&, const Entry&);
  Kernel finish() &&;

  // Modifiers must all be taken: one left over is a hard error.
  bool is(Name name) const { return name == name_; }
  bool take(Name modifier);
  bool take_any(std::initializer_list<Name> modifiers);
  Name take_type();
  Space take_space();
  void take_ordering();

  size_t operand_count() const { return statement_->operands.size(); }
  size_t elements(size_t operand) const { return statement_->operands.at(operand).names.size(); }
  Slot slot(size_t operand, u32 bytes = 4, size_t element = 0);
  std::pair<Slot, bool> predicate(size_t operand);  // and whether it is negated
  bool is_wide(size_t operand, size_t element = 0);
  bool is_predicate(size_t operand);
  Slot constant(u64 value, u32 bytes = 4);
  Slot scratch();  // 64 bits, valid within one statement
  u32 immediate(size_t operand) const;
  Address address(size_t operand);

  Instr& emit(Handler);
  // Emits `run` with all of the statement's operands, in order; `bytes` gives their sizes.
  Instr& emit(Handler run, std::initializer_list<u32> bytes);
  Kernel& kernel() { return kernel_; }

 private:
  struct Register {
    u32 bytes = 0;
    u32 first = 0, last = 0;  // the statements that mention it
    bool starts_with_write = false;
    Slot slot = kNoSlot;
  };

  void place_variables(const Module&);
  void assign_slots();
  void decode_statement();
  Name name_of(size_t operand, size_t element = 0) const;
  u32 branch_target() const;
  Register* find_register(Name);
  Slot resolve(Name, u32 bytes);
  Slot allocate(u32 bytes);

  const Entry& entry_;
  Kernel kernel_;
  const Statement* statement_ = nullptr;
  size_t statement_pc_ = 0;
  Name name_;
  std::vector<Name> modifiers_;
  std::map<Name, u32> symbols_;
  std::map<std::pair<int, Name>, Register> registers_;  // by scope and name
  std::map<std::pair<u64, bool>, Slot> constants_;
  std::map<Name, Slot> specials_;
  Slot scratch_ = kNoSlot;
};

Kernel decode(const Module&, Name kernel);

// The instruction families. Each emits nothing, and takes no modifier, if the instruction is not one of its own.
void decode_sync(Decoder&);
void decode_mbarrier(Decoder&);
void decode_async_copy(Decoder&);
void decode_memory(Decoder&);
void decode_move(Decoder&);
void decode_convert(Decoder&);
void decode_compare(Decoder&);
void decode_arithmetic(Decoder&);

SpecialRegister find_special_register(Name);

}  // namespace simulator
