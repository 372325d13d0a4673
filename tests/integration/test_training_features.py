"""Checkpointing, hooks, inference mode, mixed precision, frozen parameters and nested tensors."""

import copy
from unittest import mock

import pytest
import torch
from stack_cases import (
    FUNCTIONS,
    WIDTH,
    assert_accurate,
    assert_near,
    assert_same_bits,
    noise_like,
    operands,
    randomized,
    with_gradients,
)
from torch.utils.checkpoint import checkpoint

import fused_norm
from fused_norm._core import devices


def step(run, model, x):
    """The output and the gradients by `backward`, since reentrant checkpointing refuses `autograd.grad`."""
    x = x.detach().requires_grad_()
    model.zero_grad()
    output = run(x)
    output.backward(noise_like(output))
    return [output, x.grad, *(parameter.grad for parameter in model.parameters())]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("option", [{}, {"memory_efficient": True}, {"dropout_p": 0.5}], ids=str)
def test_checkpointing_changes_nothing(cuda, block, reentrant, option):
    block.to(cuda.device)
    vars(block.second).update(option)
    x = operands(cuda.device)[0]

    def two_steps(run):
        torch.manual_seed(1)
        return [step(run, block, x) for _ in range(2)]

    expected = two_steps(block)
    before = cuda.calls
    first, second = two_steps(lambda x: checkpoint(block, x, use_reentrant=reentrant))
    assert cuda.calls - before == 2 * 3 * block.NORMS
    if "memory_efficient" in option and not reentrant:  # whose hooks are given the input
        assert_near([*first, *second], [*expected[0], *expected[1]])
    else:
        assert_same_bits([first, second], expected)
    assert torch.equal(first[0], second[0]) == ("dropout_p" not in option)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_saved_tensor_hooks_see_all_that_backward_reads(cuda, name):
    given = operands(cuda.device)
    expected = with_gradients(FUNCTIONS[name](*given), given)
    originals = []

    def pack(tensor):
        originals.append(tensor)
        return tensor.detach().to("cpu", copy=True)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed.to(cuda.device)):
        outputs = FUNCTIONS[name](*given)
    for tensor in originals:
        tensor.data.fill_(torch.nan)
    assert len(originals) >= 3
    assert_same_bits(with_gradients(outputs, given)[len(outputs) :], expected[len(outputs) :])


def test_inference_mode(cuda, block):
    x = operands(cuda.device)[0]
    expected = block.to(cuda.device)(x)
    with torch.inference_mode():
        output = block(x.clone())
        in_place = fused_norm.add_rms_norm_(output.clone(), x.clone(), WIDTH, block.second.weight)
    assert output.is_inference()
    assert cuda.calls == 2 * block.NORMS + 1
    assert_same_bits(output, expected)
    assert_same_bits(in_place, fused_norm.add_rms_norm(expected, x, WIDTH, block.second.weight))


def test_autocast_with_a_grad_scaler(cuda, block):
    block.to(cuda.device)
    x, target = operands(cuda.device, requires_grad=False)[:2]
    in_fp32 = copy.deepcopy(block)
    (in_fp32(x) - target).square().mean().backward()
    optimizer = torch.optim.SGD(block.parameters(), lr=0.1)

    def scaled_step(scale):
        scaler = torch.amp.GradScaler(cuda.device, init_scale=scale)
        optimizer.zero_grad()
        with torch.autocast(cuda.device, torch.float16):
            assert block.first(x).dtype == torch.float16
            loss = (block(x) - target).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return scaler.get_scale()

    assert scaled_step(2.0**40) == 2.0**39  # the overflow is seen, and the step is skipped
    assert_same_bits(block.state_dict(), in_fp32.state_dict())
    assert scaled_step(2.0**10) == 2.0**10
    assert block.first.weight.grad.dtype == torch.float32
    assert_near([p.grad for p in block.parameters()], [p.grad for p in in_fp32.parameters()], 1e-2)
    assert not torch.equal(block.first.weight, in_fp32.first.weight)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("trained", ["grad_input", "grad_weight", "grad_bias"])
def test_the_kernels_are_asked_only_for_gradients_that_are_needed(cuda, trained, compiled):
    x, r, w, b = operands(cuda.device, requires_grad=False)
    leaf = {"grad_input": x, "grad_weight": w, "grad_bias": b}[trained].requires_grad_()
    call = FUNCTIONS["layer_norm"]
    (output,) = (torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call)(x, r, w, b)
    with mock.patch.object(devices.Kernels, "launch", autospec=True, side_effect=devices.Kernels.launch) as launch:
        output.backward(noise_like(output))
    asked = [name in launch.call_args.args[3] for name in ("grad_input", "grad_residual", "grad_weight", "grad_bias")]
    assert asked == [leaf is x, False, leaf is w, leaf is b]
    assert_accurate({trained: leaf.grad}, x, w, b, subtract_mean=True, grad_output=noise_like(output))


@pytest.mark.parametrize("module", [fused_norm.FastLayerNorm, fused_norm.FastRMSNorm])
def test_jagged_tensors(cuda, module):
    norm = randomized(module(WIDTH, device=cuda.device))
    x, r = operands(cuda.device, (9,))[:2]
    offsets = torch.tensor([0, 2, 9], device=cuda.device)
    nested = [torch.nested.nested_tensor_from_jagged(values, offsets) for values in (x, r)]
    outputs = [norm(nested[0]), *norm(*nested)]
    assert all(output.shape == nested[0].shape for output in outputs)
    results = with_gradients([output.values() for output in outputs], [x, r, norm.weight])
    assert cuda.calls == 4
    assert_near(results, with_gradients([norm(x), *norm(x, r)], [x, r, norm.weight]))
    with torch.no_grad(), pytest.raises(TypeError, match="input must be a dense tensor"):
        fused_norm.add_rms_norm_(*nested, WIDTH)


@pytest.mark.parametrize("eps", [1e-5, 0])
def test_the_holes_of_a_jagged_tensor_reach_no_gradient(native, eps):
    cache, _, w, b = operands(native.device, (2, 6))
    starts, lengths = torch.tensor([[1, 0], [3, 4]], device=native.device)
    tokens = [cache[0, 1:4], cache[1, :4]]
    expected = with_gradients([fused_norm.layer_norm(torch.cat(tokens), WIDTH, w, b, eps)], [w, b])
    holed = torch.full_like(cache, torch.nan)
    holed[0, 1:4], holed[1, :4] = tokens
    x = torch.nested.narrow(holed.detach(), 1, starts, lengths, layout=torch.jagged)
    values = fused_norm.layer_norm(x, WIDTH, w, b, eps).values()
    assert_near(with_gradients([torch.cat([values[1:4], values[6:10]])], [w, b]), expected)


@pytest.mark.skipif(torch.__version__ < "2.5", reason="torch 2.4 cannot pad a jagged tensor")
def test_a_jagged_tensor_keeps_its_longest_length():
    nested = torch.nested.nested_tensor([torch.randn(3, WIDTH), torch.randn(5, WIDTH)], layout=torch.jagged)
    assert fused_norm.rms_norm(nested, WIDTH).to_padded_tensor(0.0).shape == (2, 5, WIDTH)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_strided_nested_tensors(native):
    norm = randomized(fused_norm.FastLayerNorm(WIDTH, device=native.device))
    x, r = operands(native.device, (9,))[:2]
    nested = [torch.nested.as_nested_tensor([values[:2], values[2:]]) for values in (x, r)]
    outputs = [norm(nested[0]), *norm(*nested)]
    assert all([len(part) for part in output.unbind()] == [2, 7] for output in outputs)
    results = with_gradients([torch.cat(output.unbind()) for output in outputs], [x, r, norm.weight])
    assert native.calls == 4
    assert_near(results, with_gradients([norm(x), *norm(x, r)], [x, r, norm.weight]))
    with torch.no_grad():
        packed = torch.nested.nested_tensor([x[:2], x[2:]])
        assert_same_bits(torch.cat(norm(packed).unbind()), norm(x))
    with pytest.raises(ValueError, match="residual must be nested"):
        norm(nested[0], r)
    with pytest.raises(ValueError, match="residual must have parts"):
        norm(nested[0], torch.nested.as_nested_tensor([r[:3], r[3:]]))
    with pytest.raises(ValueError, match="input must end in normalized_shape"):
        fused_norm.rms_norm(nested[0], WIDTH // 2)
    with torch.no_grad(), pytest.raises(TypeError, match="input must be a dense tensor"):
        fused_norm.add_rms_norm_(*nested, WIDTH)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("zero_centered", [False, True])
def test_torch_s_encoder_infers_what_it_trained(native, zero_centered):
    """Without gradients it nests a padded batch, and its layers may read the norms' weights without calling them."""
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 2, 16, 0.0, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 2)
    for layer in encoder.layers:
        layer.norm1, layer.norm2 = (fused_norm.FastLayerNorm(WIDTH, zero_centered=zero_centered) for _ in range(2))
    encoder.to(native.device).eval()
    x = operands(native.device, (2, 5))[0]
    padding = torch.arange(5, device=native.device) >= torch.tensor([[5], [3]], device=native.device)
    expected = encoder(x, src_key_padding_mask=padding)
    with torch.no_grad():
        assert_near([encoder(x, src_key_padding_mask=padding)[~padding]], [expected[~padding]], 1e-3)
    assert native.calls == (8 if zero_centered else 4)
