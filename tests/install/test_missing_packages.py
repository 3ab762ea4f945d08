"""A library that is not installed is named as pip knows it."""

import pytest

from edged.packages import explain_missing


@pytest.mark.parametrize(
    ("module", "package"),
    [("onnx", "onnx"), ("yaml", "pyyaml"), ("google", "protobuf"), ("google.protobuf", "protobuf")],
)
def test_it_names_the_package_and_not_the_module(module, package):
    said = explain_missing(ModuleNotFoundError(name=module), "this")
    assert said.startswith(f"this needs the package {package}, ") and "Jetson" not in said


def test_pip_alone_is_not_the_advice_for_onnxruntime():
    assert "tools/install.sh" in explain_missing(ModuleNotFoundError(name="onnxruntime"), "this")


@pytest.mark.parametrize(
    "error",
    [
        *(ModuleNotFoundError(name=name) for name in ("edged.jobs.other", "numpy._core", None)),
        ImportError("libcudnn.so.9: cannot open shared object file", name="onnxruntime"),
    ],
)
def test_a_damaged_package_is_not_called_missing(error):
    assert explain_missing(error, "this") is None
