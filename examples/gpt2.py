"""GPT-2, with all its tensor work in kernels.

    python examples/gpt2.py "The capital of France is" --tokens 3

That downloads distilgpt2, and needs huggingface_hub, safetensors and tokenizers. Without a prompt, a small model with
random weights is checked against NumPy."""

import argparse

import numpy as np

import rocroller as rr
from rocroller import ops

MODEL, HEADS = "distilbert/distilgpt2", 12


def affine(x, weights, name):
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def norm(x, weights, name):
    return ops.layer_norm(x, weights[f"{name}.weight"], weights[f"{name}.bias"])


def gelu(x):
    return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


@rr.kernel
def embed(tokens, weights):  # tokens: (batch, length)
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: tokens.shape[1]]
    return x.reshape(-1, x.shape[2])


@rr.kernel
def block(x, weights, batch, heads):  # x: (batch * length, width)
    rows, width = x.shape
    mixed = affine(norm(x, weights, "ln_1"), weights, "attn.c_attn")
    q, k, v = mixed.reshape(batch, rows // batch, 3, int(heads), int(width // heads)).transpose(2, 0, 3, 1, 4)
    attended = rr.empty((batch, q.shape[2], q.shape[1], q.shape[3]), x.dtype)  # each token's heads side by side
    ops.attention(q, k, v, causal=True, out=attended.transpose(0, 2, 1, 3))
    x = (x + affine(attended.reshape(rows, width), weights, "attn.c_proj")).astype(x.dtype)
    return x + affine(gelu(affine(norm(x, weights, "ln_2"), weights, "mlp.c_fc")), weights, "mlp.c_proj")


@rr.kernel
def unembed(x, weights):
    return norm(x, weights, "ln_f") @ weights["wte.weight"].T


@rr.kernel
def extend(tokens, logits):
    return np.concatenate([tokens, logits[-1].argmax().reshape(1, 1)], axis=1)


class Model:
    """`weights` has the names of a Hugging Face checkpoint, and arrays of any kind that kernels take."""

    def __init__(self, weights, heads):
        self.heads, self.outer, self.layers = heads, {}, {}
        for name, array in weights.items():
            match name.removeprefix("transformer.").split(".", 2):
                case ["h", layer, rest] if rest != "attn.bias":  # which is a stored causal mask
                    self.layers.setdefault(int(layer), {})[rest] = array
                case [module, part]:
                    self.outer[f"{module}.{part}"] = array

    def logits(self, tokens):
        """One row for each token."""
        x = embed(tokens, self.outer)
        for layer in sorted(self.layers):
            x = block(x, self.layers[layer], tokens.shape[0], self.heads)
        return unembed(x, self.outer)


def pretrained():
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    model = Model({name: rr.asarray(array) for name, array in weights.items()}, HEADS)
    return model, Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))


def generate(prompt, count):
    model, tokenizer = pretrained()
    tokens = rr.asarray([tokenizer.encode(prompt).ids])
    for _ in range(count):
        tokens = extend(tokens, model.logits(tokens))
        print(tokenizer.decode(np.asarray(tokens)[0].tolist()))


def random_weights(layers, width, vocabulary, positions):
    inner = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    shapes = {"wte.weight": (vocabulary, width), "wpe.weight": (positions, width)}
    for name in ["ln_f", *[f"h.{layer}.ln_{n}" for layer in range(layers) for n in (1, 2)]]:
        shapes |= {f"{name}.weight": width, f"{name}.bias": width}
    for layer in range(layers):
        for name, (rows, columns) in inner.items():
            shapes[f"h.{layer}.{name}.weight"] = rows * width, columns * width
            shapes[f"h.{layer}.{name}.bias"] = columns * width
    generator = np.random.default_rng(0)
    return {
        name: generator.standard_normal(shape, np.float32) * width**-0.5 + ("ln_" in name and "weight" in name)
        for name, shape in shapes.items()
    }


def main():
    weights, tokens = random_weights(layers=1, width=32, vocabulary=50, positions=16), np.array([[3, 49, 0, 7, 7]])
    model = Model(weights, heads=2)
    logits = model.logits(tokens)

    def normed(x, source, name):
        normal = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return normal * source[f"{name}.weight"] + source[f"{name}.bias"]

    x, layer = weights["wte.weight"][tokens[0]].astype(np.float64) + weights["wpe.weight"][:5], model.layers[0]
    q, k, v = affine(normed(x, layer, "ln_1"), layer, "attn.c_attn").reshape(5, 3, 2, 16).transpose(1, 2, 0, 3)
    p = np.tril(np.exp(q @ k.mT / 4))
    x = x + affine(np.hstack(p @ v / p.sum(2, keepdims=True)), layer, "attn.c_proj")
    x = x + affine(gelu(affine(normed(x, layer, "ln_2"), layer, "mlp.c_fc")), layer, "mlp.c_proj")
    expected = normed(x, weights, "ln_f") @ weights["wte.weight"].T
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    assert extend(tokens, logits).tolist() == [[*tokens[0], expected[-1].argmax()]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt", nargs="?")
    parser.add_argument("--tokens", type=int, default=3, help="how many to generate")
    flags = parser.parse_args()
    if flags.prompt:
        generate(flags.prompt, flags.tokens)
    else:
        main()
        print("The results match NumPy.")
