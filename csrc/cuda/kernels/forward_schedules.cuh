// The two ways in which rows reach the forward kernel. Both give a thread the same elements as fp32, so the kernel's
// one body gives the same bits with either.
//
// A schedule is constructed before the dependency wait, and `start` follows the wait. For each row the body calls
// `input`, `residual` if it adds one, `inputs_were_read`, and then the rest. All threads must call each of these.
#pragma once
#include "cuda/device/parameters.cuh"
#include "cuda/kernels/traits.cuh"

namespace fused_norm::cuda {

// The block loops over rows, which arrive through the ring. The weight stays in registers, and the bias, for which
// there are none left, in shared memory.
template <typename Traits>
class Looping {
  using Tile = typename Traits::Tile;
  using Values = typename Tile::Values;
  using Index = std::conditional_t<Traits::kGeneral, int64_t, uint32_t>;
  using Ring = cuda::Ring<Tile, Index>;

 public:
  static constexpr int kLaunchBound = Tile::kPack == 1 ? launch_bound(96) : kMaxThreads;

  FUSED_NORM_DEVICE Looping(const ForwardLaunch& launch, const Tile& columns)
      : args_(launch.args),
        columns_(columns),
        loop_(args_, launch.layout),
        ring_(launch.layout),
        input_(ring_, args_.input, columns),
        residual_(ring_, args_.residual, columns),
        output_(args_.output, columns),
        residual_out_(args_.residual_out, columns),
        bias_(parameter_slots<Tile>(0)) {}

  FUSED_NORM_DEVICE void start() {
    ring_.fill(loop_, [&](Index row) { fetch(row); });
    ParameterLoad<Any, Tile> weight(args_.weight, columns_), bias(args_.bias, columns_.only_if(threadIdx.y == 0));
    const bool has_bias = runs<Traits::kBias>(args_.bias.data);
    weight.start();
    if (has_bias) {
      bias.start();
      if (threadIdx.y == 0) bias_.write(bias.as_bias());
      __syncthreads();
    }
    weight_ = weight.as_weight(args_);
  }

  FUSED_NORM_DEVICE Index row() const { return loop_.row(); }
  FUSED_NORM_DEVICE bool has_row() const { return loop_.has(row()); }

  FUSED_NORM_DEVICE Values input() const {
    ring_.wait();
    return input_.read(ring_, row(), columns_.only_if(has_row()));
  }
  FUSED_NORM_DEVICE Values residual() const { return residual_.read(ring_, row(), columns_.only_if(has_row())); }
  FUSED_NORM_DEVICE void inputs_were_read() {
    ring_.refill(loop_, [&](Index row) { fetch(row); });
  }

  FUSED_NORM_DEVICE const Values& weight() const { return weight_; }
  FUSED_NORM_DEVICE Values bias() const { return bias_.read(); }
  FUSED_NORM_DEVICE char* output() const { return output_.at(row()); }
  FUSED_NORM_DEVICE char* residual_out() const { return residual_out_.at(row()); }

  // Returns false after the block's last rows.
  FUSED_NORM_DEVICE bool advance() { return loop_.advance() || (ring_.drain(), false); }

 private:
  FUSED_NORM_DEVICE void fetch(Index row) const {
    const Tile tile = columns_.only_if(loop_.has(row));
    input_.fetch(ring_, row, tile);
    if (runs<Traits::kResidual>(args_.residual.data)) residual_.fetch(ring_, row, tile);
  }

  const ForwardArgs& args_;
  const Tile& columns_;
  RowLoop<Index> loop_;
  Ring ring_;
  typename Ring::template Stream<typename Traits::Input> input_;
  typename Ring::template Stream<typename Traits::Sum> residual_;
  Columns<typename Traits::Output> output_;
  Columns<typename Traits::Sum> residual_out_;
  Slots<Tile> bias_;
  Values weight_;
};

// Each thread takes one row, straight into its registers. It locates the row before the dependency wait, and the loads
// go out together after it, so a call makes one round trip to memory where the registers allow.
template <typename Traits>
class OneShot {
  using Tile = typename Traits::Tile;
  using Values = typename Tile::Values;
  using Input = typename Traits::Input;
  using Sum = typename Traits::Sum;
  using Parameter = typename Traits::Parameter;

  // A parameter for which there is no room beside the rows waits until they have been added. With fp32 parameters there
  // is no room for the bias even then, and it waits for its use.
  template <typename T>
  static constexpr int kWords = T::kBits ? Tile::kPacks * words_in<T>(Tile::kPack) : 0;
  static constexpr int kRegistersForLoads = 80;  // of 128: the rest hold addresses and the first results
  static constexpr int kSpareWords = kRegistersForLoads - kWords<Input> - kWords<Sum>;
  static constexpr bool kWeightFirst = kWords<Parameter> <= kSpareWords;
  static constexpr bool kBiasFirst = 2 * kWords<Parameter> <= kSpareWords;
  static constexpr bool kBiasLast = kWords<Parameter> == 32 && Sum::kBits > 0;

 public:
  // Only its resident rows are in flight, and a plain 16-bit call has the fewest bytes in each.
  static constexpr bool kIsPlain16Bit = Input::kBits == 16 && Sum::kBits == 0 && Traits::Output::kBits == 16;
  static constexpr int kLaunchBound =
      !kIsPlain16Bit ? kMaxThreads : launch_bound(Traits::kNorm == Norm::kRms ? 72 : 96);

  FUSED_NORM_DEVICE OneShot(const ForwardLaunch& launch, const Tile& columns)
      : args_(launch.args),
        row_(int64_t{blockIdx.x} * blockDim.y + threadIdx.y),
        tile_(columns.only_if(has_row())),
        input_at_(locate<Input>(args_.input)),
        residual_at_(locate<Sum>(args_.residual)),
        output_at_(locate<typename Traits::Output>(args_.output)),
        residual_out_at_(locate<Sum>(args_.residual_out)),
        weight_(args_.weight, tile_),
        bias_(args_.bias, tile_) {}

  FUSED_NORM_DEVICE void start() {
    input_ = tile_.template load<Input>(input_at_, args_.input.dtype);
    residual_ = tile_.only_if(runs<Traits::kResidual>(args_.residual.data))
                    .template load<Sum>(residual_at_, args_.residual.dtype);
    load_parameters(kWeightFirst, kBiasFirst);
  }

  FUSED_NORM_DEVICE int64_t row() const { return row_; }
  FUSED_NORM_DEVICE bool has_row() const { return row_ < args_.rows; }

  FUSED_NORM_DEVICE Values input() const { return input_.unpack(args_.input.dtype); }
  FUSED_NORM_DEVICE Values residual() const { return residual_.unpack(args_.residual.dtype); }
  FUSED_NORM_DEVICE void inputs_were_read() { load_parameters(!kWeightFirst, !kBiasFirst && !kBiasLast); }

  FUSED_NORM_DEVICE Values weight() const { return weight_.as_weight(args_); }
  FUSED_NORM_DEVICE Values bias() {
    load_parameters(false, kBiasLast);
    return bias_.as_bias();
  }
  FUSED_NORM_DEVICE char* output() const { return output_at_; }
  FUSED_NORM_DEVICE char* residual_out() const { return residual_out_at_; }

  FUSED_NORM_DEVICE bool advance() const { return false; }

 private:
  template <typename T>
  FUSED_NORM_DEVICE char* locate(const Rows& rows) const {
    return T::kBits ? ptx::keep_in_register(Columns<T>(rows, tile_).at(row_)) : nullptr;
  }

  FUSED_NORM_DEVICE void load_parameters(bool weight, bool bias) {
    if (weight) weight_.start();
    if (bias && Traits::kBias != Stage::kNever) bias_.start();
  }

  const ForwardArgs& args_;
  int64_t row_;
  Tile tile_;
  char *input_at_, *residual_at_, *output_at_, *residual_out_at_;
  typename Tile::template Packed<Input> input_;
  typename Tile::template Packed<Sum> residual_;
  ParameterLoad<Parameter, Tile> weight_, bias_;
};

}  // namespace fused_norm::cuda
