"""Describes the software and the hardware on which compiled code depends."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

# The packages that generate kernels, or whose code or libraries the kernels are built from.
_PACKAGES = re.compile(
    r"(vllm|sgl|(py|zen)?torch|transformers|triton|flash|deep_|tilelang|xformers|compressed|nvidia|cuda|amd"
    r"|aiter|intel).*\.dist-info",
    re.IGNORECASE,
)
# The fields of /proc/cpuinfo that decide what `-march=native` may emit, on x86, Arm, POWER, s390x and RISC-V.
_CPU_FIELDS = {"vendor_id", "cpu family", "model", "flags", "CPU part", "Features", "cpu", "features", "isa"}
_NVML_TEXT_BYTES = 96


def digest(*factors: object) -> str:
    """A name for these values, which must be as JSON would hold them."""
    return hashlib.sha256(json.dumps(factors, sort_keys=True).encode()).hexdigest()[:32]


def resolve_environment() -> None:
    """Makes later imports use the real path of a virtual environment that was reached through a link.

    Compilers' own keys hold torch's path, so the same installation would otherwise compile once for each of its names.
    """
    if sys.prefix != sys.base_prefix:
        real = Path(sys.prefix).resolve()
        for index, entry in enumerate(sys.path):
            if Path(entry).is_relative_to(sys.prefix):
                sys.path[index] = str(real / Path(entry).relative_to(sys.prefix))


@functools.cache
def software(engine: str) -> list[object]:
    """Python, the C library, and the engine's packages. Their paths count too, since compilers' own keys hold them."""
    specs = (importlib.util.find_spec(name) for name in (engine, "torch"))
    sites = sorted({str(Path(spec.origin).parents[1]) for spec in specs if spec and spec.origin})
    packages = sorted(name for site in sites for name in os.listdir(site) if _PACKAGES.fullmatch(name))
    return [sys.version, sys.platform, platform.machine(), platform.libc_ver(), sites, packages]


def processor() -> list[str]:
    """The CPU's model and flags."""
    try:
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return [platform.processor(), _output("sysctl", "-n", "machdep.cpu.brand_string")]
    return [line for line in first.splitlines() if line.partition(":")[0].strip() in _CPU_FIELDS]


def cpp_compiler() -> str:
    """The version of the compiler that Inductor builds a CPU's kernels with."""
    return _output(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++"), "--version")


def gpus() -> list[str]:
    """The driver's version, and for NVIDIA's the GPUs' models. It is empty with no driver, and opens no device."""
    with contextlib.suppress(OSError):
        return [Path("/sys/module/amdgpu/version").read_text()]
    with contextlib.suppress(OSError, AttributeError):
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() == 0:
            try:
                return _ask_nvml(nvml)
            finally:
                nvml.nvmlShutdown()
    return []


def _ask_nvml(nvml: ctypes.CDLL) -> list[str]:
    driver = ctypes.create_string_buffer(_NVML_TEXT_BYTES)
    nvml.nvmlSystemGetDriverVersion(driver, _NVML_TEXT_BYTES)
    count = ctypes.c_uint()
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    models = set()
    for index in range(count.value):
        device = ctypes.c_void_p()
        name = ctypes.create_string_buffer(_NVML_TEXT_BYTES)
        if nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(device)) == 0:
            nvml.nvmlDeviceGetName(device, name, _NVML_TEXT_BYTES)
            models.add(name.value.decode(errors="replace"))
    return [driver.value.decode(errors="replace"), *sorted(models)]


def _output(*command: str) -> str:
    try:
        return subprocess.check_output(command, env={**os.environ, "LC_ALL": "C"}, text=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return ""
