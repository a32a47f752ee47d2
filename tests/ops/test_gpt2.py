"""The GPT-2 example with its real weights, against `transformers`. It downloads 350 MB, so it runs only on request."""

import os
import runpy
from pathlib import Path

import numpy as np
import pytest

import rocroller as rr


@pytest.mark.skipif(not os.environ.get("ROCROLLER_TEST_GPT2"), reason="ROCROLLER_TEST_GPT2 is not set")
def test_distilgpt2_gives_the_logits_of_transformers():
    import torch
    import transformers

    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/gpt2.py"))
    model, tokenizer = example["pretrained"]()
    tokens = [tokenizer.encode("The quick brown fox jumps over the").ids]
    expected = transformers.AutoModelForCausalLM.from_pretrained(example["MODEL"])(torch.tensor(tokens)).logits[0]
    logits = np.asarray(model.logits(rr.asarray(tokens)))
    print("largest difference:", np.abs(logits - expected.detach().numpy()).max())
    np.testing.assert_allclose(logits, expected.detach(), atol=1e-3)
