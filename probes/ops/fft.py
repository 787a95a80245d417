"""Fourier transforms. A complex number is a last axis of two reals, as in ONNX."""

import numpy as np

from probes.ops.record import Form, Op, data, positive, weight
from probes.reference.sequences import as_complex, as_pairs, istft, stft

_REAL = {"x": data(2, 8)}
_COMPLEX = {"x": data(2, 8, 2)}
_COMPLEX_CUBE = {"x": data(2, 2, 4, 2)}
_WINDOW = weight(8, low=0.25)
_BASIS = as_pairs(np.fft.rfft(np.eye(8))).reshape(8, 10).round(15).tolist()


def _to_real(name: str) -> str:
    return f"torch.fft.{name}(torch.complex(x[..., 0], x[..., 1]))"


def _on_complex(name: str) -> str:
    return f"torch.view_as_real({_to_real(name)})"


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
    Op("irfft", {"x": data(2, 5, 2)}, lambda x: np.fft.irfft(as_complex(x)), _to_real("irfft"), free_axes=(0,)),
    Op("fft", _COMPLEX, lambda x: as_pairs(np.fft.fft(as_complex(x))), _on_complex("fft"), "DFT(x)", free_axes=(0,)),
    Op(
        "ifft",
        _COMPLEX,
        lambda x: as_pairs(np.fft.ifft(as_complex(x))),
        _on_complex("ifft"),
        "DFT(x, inverse=1)",
        free_axes=(0,),
    ),
    Op("fft2", _COMPLEX, lambda x: as_pairs(np.fft.fft2(as_complex(x))), _on_complex("fft2"), free_axes=(0,)),
    Op("rfft2", {"x": data(4, 4)}, lambda x: as_pairs(np.fft.rfft2(x)), "torch.view_as_real(torch.fft.rfft2(x))"),
    Op("ifft2", _COMPLEX, lambda x: as_pairs(np.fft.ifft2(as_complex(x))), _on_complex("ifft2"), free_axes=(0,)),
    Op("irfft2", {"x": data(4, 3, 2)}, lambda x: np.fft.irfft2(as_complex(x)), _to_real("irfft2"), free_axes=(0,)),
    Op("fftn", _COMPLEX_CUBE, lambda x: as_pairs(np.fft.fftn(as_complex(x))), _on_complex("fftn"), free_axes=(0,)),
    Op("ifftn", _COMPLEX_CUBE, lambda x: as_pairs(np.fft.ifftn(as_complex(x))), _on_complex("ifftn"), free_axes=(0,)),
    Op("rfftn", {"x": data(2, 4, 4)}, lambda x: as_pairs(np.fft.rfftn(x)), "torch.view_as_real(torch.fft.rfftn(x))"),
    Op("irfftn", {"x": data(2, 4, 3, 2)}, lambda x: np.fft.irfftn(as_complex(x)), _to_real("irfftn"), free_axes=(0,)),
    Op("hfft", {"x": data(2, 5, 2)}, lambda x: np.fft.hfft(as_complex(x)), _to_real("hfft"), free_axes=(0,)),
    Op("ihfft", _REAL, lambda x: as_pairs(np.fft.ihfft(x)), "torch.view_as_real(torch.fft.ihfft(x).resolve_conj())"),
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
        free_axes=(0,),
    ),
    Op(
        "polar",
        {"x": positive(8), "y": data(8)},
        lambda x, y: as_pairs(x * np.exp(1j * y)),
        "torch.view_as_real(torch.polar(x, y))",
        rewrite=Form("cosine and sine", "torch.stack([x * y.cos(), x * y.sin()], -1)"),
    ),
]
