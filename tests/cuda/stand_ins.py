"""Builds the stand-ins for NVIDIA's libraries. Run as a program, it builds them in the folder that it is given."""

import importlib.util
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
NO_HEADERS = "the stand-ins are built against cuda.h and cufile.h, which come with torch's CUDA builds"


def build(folder):
    """Returns False where the headers are missing."""
    packages = importlib.util.find_spec("nvidia")
    places = [*(packages.submodule_search_locations if packages else ()), "/usr/local"]
    headers = [
        path.parent for name in ("cuda", "cufile") for at in places for path in Path(at).glob(f"*/include/{name}.h")
    ]
    if len(headers) < 2:
        return False
    for source, name, *rest in (("driver.c", "libcuda.so.1"), ("cufile.c", "libcufile.so.0", folder / "libcuda.so.1")):
        flags = ["-shared", "-fPIC", "-pthread", "-O", "-Wall", "-Werror", *(f"-isystem{path}" for path in headers)]
        subprocess.run(["cc", *flags, f"-Wl,-soname,{name}", "-o", folder / name, HERE / source, *rest], check=True)
    return True


if __name__ == "__main__" and not build(Path(sys.argv[1])):
    sys.exit(NO_HEADERS)
