"""Cross-compile the kernel's C for aarch64 and run its CRC under QEMU: `python -m tests.kernel.aarch64`.

Needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user. Arguments replace the compiler,
as in `clang --target=aarch64-linux-gnu`.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.native_build import ROOT


def main():
    intrinsics = ROOT / "streamrec/_kernel/_compiled/intrinsics"
    compiler = sys.argv[1:] or ["aarch64-linux-gnu-gcc"]
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "cross_check")
        sources = [Path(__file__).with_name("cross_check.c"), *intrinsics.glob("*.c")]
        flags = ["-O3", "-Wall", "-Werror", "-static", "-I", intrinsics, "-o", program]
        subprocess.run([*compiler, *flags, *sources], check=True)
        paths = subprocess.check_output(["qemu-aarch64", program], text=True).split()
    print("CRC-32C is right on:", *paths)
    return paths != ["armv8", "portable"]


if __name__ == "__main__":
    sys.exit(main())
