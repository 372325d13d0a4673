// Turns the addresses of one warp instruction into host pointers, after checking them and counting the traffic.
#pragma once
#include "machine.h"

namespace simulator {

// Global addresses are host pointers. The other spaces get a tag in the top byte when generic.
// A shared address in another block has that block's rank + 1 in bits 24..31.
constexpr u32 kTagShift = 56, kRankShift = 24, kOffsetMask = (1 << kRankShift) - 1;
constexpr u64 generic_tag(Space s) {
  return s == Space::Global ? 0 : u64(s == Space::Cluster ? Space::Shared : s) << kTagShift;
}

// A relaxed write to global memory is atomic, and so races with nothing that the kernels do.
enum class Use { Read, Write, RelaxedWrite, AsyncWrite, Prefetch };

struct Request {
  Space space;
  Address address;
  Use use;
  u32 bytes, align;
};

class Access {
 public:
  Access(Warp&, const Instr&, const Request&, Mask lanes);

  u8* operator[](int lane) const { return reinterpret_cast<u8*>(at_[lane]); }
  bool is_one_run() const { return one_run_; }  // all 32 lanes, back to back

 private:
  struct Span {
    u64 start, end;
    bool contiguous;  // lane i is at lane 0 + i * bytes
    bool uniform;
  };

  void locate(Space, Mask lanes);
  Span measure(Mask lanes);
  void locate_global(Mask lanes);
  void locate_shared(Space, Mask lanes);
  void locate_private(Space, Mask lanes);
  template <class AnyShadow>
  void check_races(AnyShadow&, const Span&, Mask lanes);
  void shift(Mask lanes, u64 distance);
  u32 count_sectors(const Span&, Mask lanes) const;
  u32 count_bank_conflicts(Mask lanes) const;

  alignas(32) u64 at_[kLanes];
  Warp& w_;
  const Instr& in_;
  const Request request_;
  bool one_run_ = false;
};

struct SharedRef {
  Block* block;
  u32 offset;
};

// Checks that the block exists and is running, and that `bytes` at `address` are inside its shared memory.
SharedRef find_shared(Warp&, Space, u64 address, u64 bytes);

}  // namespace simulator
