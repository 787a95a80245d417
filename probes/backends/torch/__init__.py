"""PyTorch in eager mode."""

from probes import dtypes
from probes.backends.spec import Spec

SPEC = Spec(
    name="torch",
    title="torch",
    module="torch",
    distributions=("torch",),
    devices=("cpu", "cuda", "mps", "xpu"),
    dtypes=dtypes.ALL,
    routes=("torch",),
    variables=("TORCH", "PYTORCH", "ATEN_", "CUDA", "CUDNN", "CUBLAS", "NVIDIA_", "HIP", "ROC", "HSA_", "MKL", "SYCL"),
    import_seconds={"torch": 1.3},
    cell_seconds=0.001,
    process="torch",
    opens=("torch",),
)
