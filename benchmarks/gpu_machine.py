"""Prints, as JSON, what `gpu_report.py` says of the machine. Its argument is the device."""

import importlib.metadata
import importlib.util
import json
import os
import platform
import subprocess
import sys

import torch


def version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # it may come under another name, as on ROCm
        if importlib.util.find_spec(package) is None:
            return "not installed"
        names = importlib.metadata.packages_distributions().get(package)
        return importlib.metadata.version(names[0]) if names else "of an unknown version"


def driver() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=10).split()[0]
    except (OSError, IndexError, subprocess.SubprocessError):
        return "unknown"


def facts(device: str) -> dict[str, str]:
    name = f"{platform.machine()} CPU"
    if device == "cuda":
        name = torch.cuda.get_device_name() if torch.cuda.is_available() else "none"
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    apex = version("apex")
    if apex != "not installed" and importlib.util.find_spec("amp_C") is None:
        apex += ", without its CUDA extension"
    found = {
        "device": name,
        "driver": driver(),
        "Python": platform.python_version(),
        "torch": f"{torch.__version__}, {toolkit}",
        "Triton": version("triton"),
        "apex": apex,
        "HYDRA_OPTIM_KERNELS": os.environ.get("HYDRA_OPTIM_KERNELS") or "not set",
    }
    try:
        from hydra_optim.kernels.choice import backend_on

        found["our kernels"] = backend_on(torch.device(device)) if name != "none" else "none"
    except Exception as error:
        found["our kernels"] = f"unknown: {type(error).__name__}: {error}"
    return found


if __name__ == "__main__":
    print(json.dumps(facts(sys.argv[1])))
