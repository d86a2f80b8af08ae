"""Compile protos/ into the descriptor set that streamrec ships. Run it after editing a .proto file.

python protos/generate.py [OUTPUT]
"""

import subprocess
import sys
from pathlib import Path

PROTOS = Path(__file__).resolve().parent
SHIPPED = PROTOS.parent / "streamrec" / "_proto" / "messages.binpb"


def generate(output: Path) -> None:
    sources = sorted(path.relative_to(PROTOS).as_posix() for path in PROTOS.rglob("*.proto"))
    compiler = [sys.executable, "-m", "grpc_tools.protoc", "--proto_path=.", "--include_imports"]
    subprocess.run([*compiler, f"--descriptor_set_out={output.resolve()}", *sources], cwd=PROTOS, check=True)


if __name__ == "__main__":
    generate(Path(sys.argv[1]) if len(sys.argv) > 1 else SHIPPED)
