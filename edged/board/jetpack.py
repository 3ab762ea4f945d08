"""What each JetPack that edged supports needs of its Python libraries. The installer and `doctor` both go by this."""

from __future__ import annotations

from typing import NamedTuple

from edged.board.libraries import release_of

OLDEST_ONNXRUNTIME = "1.19.2"


class Needs(NamedTuple):
    cuda: str
    numpy_1: bool  # its TensorRT bindings and onnxruntime builds are made for numpy 1
    onnxruntime: str  # which build fits, and who publishes it
    from_index: str | None = None  # a requirement that pip's usual index satisfies with such a build

    @property
    def cuda_package(self) -> str:
        return "cuda-toolkit-" + self.cuda.replace(".", "-")


_JETPACK_6_0 = Needs(
    "12.2",
    True,
    f"onnxruntime-gpu {OLDEST_ONNXRUNTIME} or newer for Python 3.10, CUDA 12.2 and cuDNN 8. NVIDIA's Jetson Zoo has "
    "only older ones, so build it from source, or move to JetPack 6.2",
)
_JETPACK_6_1 = Needs(
    "12.6",
    True,
    "onnxruntime-gpu 1.23.0 for Python 3.10, CUDA 12.6 and cuDNN 9. Jetson AI Lab (in its jp6/cu126 index) and "
    "Ultralytics (among its release assets) publish it as onnxruntime_gpu-1.23.0-cp310-cp310-linux_aarch64.whl",
)
_JETPACK_7_0 = Needs(
    "13.0",
    False,
    "onnxruntime-gpu 1.32 or newer, Microsoft's first release with kernels for Orin and Thor",
    "onnxruntime-gpu>=1.32",
)
SUPPORTED = {
    "6.0": _JETPACK_6_0,
    "6.1": _JETPACK_6_1,
    "6.2": _JETPACK_6_1,
    "7.0": _JETPACK_7_0,
    "7.1": _JETPACK_7_0,
    "7.2": _JETPACK_7_0._replace(cuda="13.2"),
}


def refusal(jetpack: str) -> str:
    return (
        f"JetPack {jetpack} is not supported yet: edged needs Python 3.10, which came with JetPack 6. "
        "An Orin can move to JetPack 6; a Xavier or an older board cannot."
    )


def fits_a_jetson(onnxruntime_gpu: str) -> bool:
    """Microsoft's aarch64 builds 1.29 to 1.31 offer the CUDA provider, but hold no kernel that a Jetson can run."""
    release = release_of(onnxruntime_gpu)
    return release >= release_of(OLDEST_ONNXRUNTIME) and not (1, 29) <= release < (1, 32)
