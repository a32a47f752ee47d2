"""A bfloat16 forward pass of GPT-2 on an NVIDIA GPU, beside torch and torch.compile, all replayed from graphs."""

import pytest

from benchmarks.gpu import gpu_seconds, torch
from examples import gpt2

LAYERS, WIDTH, VOCABULARY, POSITIONS = 12, 768, 50257, 1024
LEAST_OF_EAGER, LEAST_OF_COMPILED = 1.2, 1.0
functional = torch.nn.functional


def affine(x, weights, name):
    return torch.addmm(weights[f"{name}.bias"], x, weights[f"{name}.weight"])


def norm(x, weights, name):
    return functional.layer_norm(x, (WIDTH,), weights[f"{name}.weight"], weights[f"{name}.bias"])


def embed(tokens, weights):
    return (weights["wte.weight"][tokens] + weights["wpe.weight"][: tokens.shape[1]]).reshape(-1, WIDTH)


def block(x, weights, batch):
    mixed = affine(norm(x, weights, "ln_1"), weights, "attn.c_attn")
    q, k, v = mixed.reshape(batch, -1, 3, gpt2.HEADS, WIDTH // gpt2.HEADS).permute(2, 0, 3, 1, 4)
    attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(x.shape)
    x = x + affine(attended, weights, "attn.c_proj")
    hidden = functional.gelu(affine(norm(x, weights, "ln_2"), weights, "mlp.c_fc"), approximate="tanh")
    return x + affine(hidden, weights, "mlp.c_proj")


def unembed(x, weights):
    return norm(x, weights, "ln_f") @ weights["wte.weight"].T


def forward(model, tokens, embed, block, unembed):
    x = embed(tokens, model.outer)
    for layer in range(LAYERS):
        x = block(x, model.layers[layer], tokens.shape[0])
    return unembed(x, model.outer)


def print_kernels(name, call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    print(f"  {name}:")
    for kernel in profile.key_averages():
        if kernel.device_time_total:
            print(f"    {kernel.count:3} x {kernel.device_time:7.1f} us  {kernel.key[:80]}", flush=True)


@pytest.fixture(scope="module")
def model():
    weights = gpt2.random_weights(LAYERS, WIDTH, VOCABULARY, POSITIONS)
    return gpt2.Model({name: torch.from_numpy(x).cuda().bfloat16() for name, x in weights.items()}, gpt2.HEADS)


@pytest.mark.parametrize(("batch", "length"), [(1, 128), (8, 1024)])
def test_a_forward_pass(benchmark, model, batch, length):
    """Both compilers see one block at a time."""
    tokens, parts = torch.randint(VOCABULARY, (batch, length), device="cuda"), (embed, block, unembed)
    compiled = [torch.compile(part, dynamic=False) for part in parts]
    contenders = {
        "rocroller": lambda: model.logits(tokens),
        "torch": lambda: forward(model, tokens, *parts),
        "torch.compile": lambda: forward(model, tokens, *compiled),
    }
    seconds = gpu_seconds(contenders, benchmark)
    listed = ", ".join(f"{name} {time * 1e3:.3f} ms" for name, time in seconds.items())
    print(f"\nGPT-2, {batch} x {length} tokens: {listed}", flush=True)
    for name in ("rocroller", "torch.compile"):
        print_kernels(name, contenders[name])
    ours, theirs = contenders["rocroller"](), contenders["torch"]()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=theirs.abs().max().item() / 16)
    assert seconds["torch"] >= LEAST_OF_EAGER * seconds["rocroller"]
    assert seconds["torch.compile"] >= LEAST_OF_COMPILED * seconds["rocroller"]
