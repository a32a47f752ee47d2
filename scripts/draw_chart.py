"""Draw the README's chart from the output of the GPU benchmarks.

python scripts/draw_chart.py .benchmarks/races.json docs/speed.svg"""

import json
import re
import sys
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt

# Each family is the races whose names match, and is drawn once for each of these peers.
FAMILIES = {
    "square products, 16-bit": (r"\d+ cubed .* b?float16", ("cuBLAS", "Triton")),
    "square products, 8-bit": (r".*(fp8|float8).*", ("cuBLAS", "Triton")),
    "awkward products": (r"\d+x\d+x\d+", ("cuBLAS", "Triton")),
    "products of random shapes": (r"random .*", ("cuBLAS",)),
    "fused layers": (r"bias and GELU|SwiGLU", ("torch", "torch.compile")),
    "attention": (r"attention \d+( causal)?", ("cuDNN", "Triton")),
    "norms, sums, transposes": (r".* of \d+ float\d+", ("Triton", "torch.compile")),
    "thirty other kernels": (r".*\b(small|large)\b.*", ("torch.compile",)),
}
WIN, LOSS = "#1f77b4", "#d62728"


def rows_of(races):
    for family, (pattern, peers) in FAMILIES.items():
        members = [seconds for name, seconds in races.items() if re.fullmatch(pattern, name)]
        for peer in peers:
            if ratios := [seconds[peer] / seconds["rocroller"] for seconds in members if peer in seconds]:
                yield f"{family}, beside {peer}", ratios


def draw(source, destination):
    gpu, races = max(json.loads(Path(source).read_text(encoding="utf-8")).items(), key=lambda each: len(each[1]))
    rows = list(rows_of(races))
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10}
    figure, axes = plt.subplots(figsize=(9, 1.2 + 0.3 * len(rows)), layout="constrained")
    for place, (_, ratios) in enumerate(rows):
        axes.scatter(ratios, [place] * len(ratios), s=22, c=[LOSS if x < 1 else WIN for x in ratios], alpha=0.6, lw=0)
        axes.plot([geometric_mean(ratios)] * 2, [place - 0.35, place + 0.35], color="black")
    axes.axvline(1, color="grey", lw=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:g}x")
    axes.set_yticks(range(len(rows)), [f"{name}: {geometric_mean(ratios):.2f}x" for name, ratios in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    figure.supxlabel(
        "Our speed over the peer's. A dot is a case, red if we lose; a bar is the geometric mean.", size=10
    )
    axes.set_title(gpu)
    figure.savefig(destination, metadata={"Date": None} if destination.endswith(".svg") else None)


if __name__ == "__main__":
    draw(*sys.argv[1:])
