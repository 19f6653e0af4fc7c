"""Which packages each extra brings, and which extras each command needs."""

from importlib import metadata

from prm.errors import InputError

_MODEL = ("torch", "transformers", "peft")
# The packages that tell whether an extra is installed.
EXTRAS = {
    "model": _MODEL,
    "train": (*_MODEL, "deepspeed", "datasets", "ray"),
    "serve": (*_MODEL, "ray", "fastapi", "prometheus-client"),
    "wandb": ("wandb",),
    "flash": ("flash-attn",),
}
# For commands that need a module only with some settings or files.
_MODULES = {
    "model": {*_MODEL, "safetensors", "numpy", "huggingface_hub", "tokenizers", "jinja2"},
    "train": {"cloudpickle", "deepspeed", "datasets", "pyarrow", "ray", "psutil"},
    "serve": {"fastapi", "starlette", "prometheus_client"},
    "wandb": {"wandb"},
}


def version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def require(*extras: str) -> None:
    """Before any work, so that a late stage does not find a package missing."""
    if missing := [name for extra in extras for name in EXTRAS[extra] if not version(name)]:
        raise InputError(_advice(missing[0], extras[0] if len(extras) == 1 else "all"))


def advice(error: ModuleNotFoundError) -> str | None:
    extra = next((extra for extra, modules in _MODULES.items() if error.name in modules), None)
    return extra and _advice(str(error.name), extra)


def _advice(missing: str, extra: str) -> str:
    return f"The package {missing} is missing: pip install 'stepwise-prm[{extra}]'"
