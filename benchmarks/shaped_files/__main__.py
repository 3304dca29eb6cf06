"""The command that writes them."""

import argparse
from pathlib import Path

from benchmarks.shaped_files.files import write_adapter, write_model
from benchmarks.shaped_files.shapes import MODELS


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes GGUF files of real shapes with random weights.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--mtp", action="store_true", help="with the layer for multi-token prediction")
    parser.add_argument("--lora_rank", type=int, default=0, help="also write an adapter of this rank")
    options = parser.parse_args()
    if options.mtp and (plain := [name for name in options.models if not MODELS[name].value_heads]):
        parser.error(f"{plain[0]} has no MTP layer; leave it out of --models")
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.models:
        shape = MODELS[name]._replace(mtp_layers=int(options.mtp))
        paths = [write_model(options.folder / f"{name}{'-MTP' * options.mtp}-{shape.mix}.gguf", shape)]
        if options.lora_rank > 0:
            paths.append(write_adapter(options.folder / f"{name}-lora.gguf", shape, options.lora_rank))
        for path in paths:
            print(f"{path}: {path.stat().st_size / 2**30:.2f} GiB")


if __name__ == "__main__":
    main()
