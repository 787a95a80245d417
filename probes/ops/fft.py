"""Fourier transforms. A complex number is a last axis of two reals, as in ONNX."""

import numpy as np

from probes.ops.record import Form, Op, data, positive, weight
from probes.reference.sequences import as_complex, as_pairs, istft, stft

_REAL = {"x": data(2, 8)}
_COMPLEX = {"x": data(2, 8, 2)}
_WINDOW = weight(8, low=0.25)
_BASIS = as_pairs(np.fft.rfft(np.eye(8))).reshape(8, 10).round(15).tolist()


def _on_complex(name: str) -> str:
    return f"torch.view_as_real(torch.fft.{name}(torch.complex(x[..., 0], x[..., 1])))"


OPS = [
    Op(
        "rfft",
        _REAL,
        lambda x: as_pairs(np.fft.rfft(x)),
        "torch.view_as_real(torch.fft.rfft(x))",
        "DFT(Unsqueeze(x, [2]), onesided=1)",
        rewrite=Form(
            "a product with the DFT matrix",
            f"(x @ torch.tensor({_BASIS}, dtype=x.dtype, device=x.device)).reshape(2, 5, 2)",
            f"Reshape(MatMul(x, {_BASIS}), [2, 5, 2])",
        ),
    ),
    Op(
        "irfft",
        {"x": data(2, 5, 2)},
        lambda x: np.fft.irfft(as_complex(x)),
        "torch.fft.irfft(torch.complex(x[..., 0], x[..., 1]))",
    ),
    Op("fft", _COMPLEX, lambda x: as_pairs(np.fft.fft(as_complex(x))), _on_complex("fft"), "DFT(x)"),
    Op("ifft", _COMPLEX, lambda x: as_pairs(np.fft.ifft(as_complex(x))), _on_complex("ifft"), "DFT(x, inverse=1)"),
    Op("fft2", _COMPLEX, lambda x: as_pairs(np.fft.fft2(as_complex(x))), _on_complex("fft2")),
    Op("rfft2", {"x": data(4, 4)}, lambda x: as_pairs(np.fft.rfft2(x)), "torch.view_as_real(torch.fft.rfft2(x))"),
    Op(
        "stft",
        {"x": data(1, 16), "window": _WINDOW},
        lambda x, window: stft(x, window, 4),
        "torch.view_as_real(torch.stft(x, 8, 4, window=window, center=False, return_complex=True)).transpose(1, 2)",
        "STFT(Unsqueeze(x, [2]), 4, window, 8)",
    ),
    Op(
        "istft",
        {"x": data(5, 3, 2), "window": _WINDOW},
        lambda x, window: istft(x, window, 4),
        "torch.istft(torch.complex(x[..., 0], x[..., 1]), 8, 4, window=window, center=False)",
    ),
    Op(
        "polar",
        {"x": positive(8), "y": data(8)},
        lambda x, y: as_pairs(x * np.exp(1j * y)),
        "torch.view_as_real(torch.polar(x, y))",
        rewrite=Form("cosine and sine", "torch.stack([x * y.cos(), x * y.sin()], -1)"),
    ),
]
