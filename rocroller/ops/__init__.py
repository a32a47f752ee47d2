"""Ready-made kernels, written in the public language. Each can also be called inside a kernel of your own."""

from rocroller.ops.attentions import attention, attention_backward, attention_forward, paged_attention
from rocroller.ops.microscaling import mx_matmul, mx_quantize, pack
from rocroller.ops.products import dequantize, grouped_matmul, matmul, quantize, scaled_matmul
from rocroller.ops.rows import (
    cross_entropy,
    cross_entropy_backward,
    layer_norm,
    layer_norm_backward,
    rms_norm,
    rms_norm_backward,
    rotary_embedding,
    softmax,
    softmax_backward,
)

__all__ = ["attention", "attention_backward", "attention_forward", "paged_attention", "rotary_embedding"]
__all__ += ["dequantize", "grouped_matmul", "matmul", "quantize", "scaled_matmul"]
__all__ += ["mx_matmul", "mx_quantize", "pack"]
__all__ += ["layer_norm", "layer_norm_backward", "rms_norm", "rms_norm_backward"]
__all__ += ["cross_entropy", "cross_entropy_backward", "softmax", "softmax_backward"]
