"""Explains a library that an installation lacks."""

# The modules whose package has another name. `pip install` of the module's name would fail, or get a stranger's code.
_PACKAGES = {
    "PIL": "pillow",
    "google": "protobuf",
    "markdown_it": "markdown-it-py",
    "prometheus_client": "prometheus-client",
    "yaml": "pyyaml",
}


def explain_missing(error: BaseException, what: str) -> str | None:
    """None if the error has another cause, as when a module of an installed package is missing."""
    if not isinstance(error, ModuleNotFoundError) or not error.name:
        return None
    module = "google" if error.name == "google.protobuf" else error.name
    if "." in module:
        return None
    advice = "If this is a client-only install, add that package, or install edged without --no-deps to get them all"
    if module == "onnxruntime":
        advice += ". On a Jetson, pip leaves it out, and tools/install.sh chooses the right build"
    return f"{what} needs the package {_PACKAGES.get(module, module)}, which is not installed. {advice}"
