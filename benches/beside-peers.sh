#!/usr/bin/env bash
# Runs memres beside the driver, RMM, PyTorch and CuPy, in about 30 minutes. Needs a GPU, g++, a CUDA toolkit, and
#   pip install . torch torchvision transformers cupy-cuda13x rmm-cu13
# Usage: benches/beside-peers.sh [TRACE.csv.gz...]     ONLY=REGEX keeps the matching rows of allocators.
set -euo pipefail
root=$(dirname "$(dirname "$(realpath "$0")")")
peers=$root/benches/peers build=$root/target/peers
(($#)) || set -- "$root"/traces/*.csv.gz

cargo build --manifest-path "$root/Cargo.toml" --release -p memres-capi -p memres-closures
export MEMRES_LIB=$root/target/release/libmemres.so CLOSURES_LIB=$root/target/release/libmemres_closures.so
"$peers/build.sh" "$build"
"$peers/run.sh" "$build" "$@"
"$peers/adaptors.sh" "$build"
cargo bench --manifest-path "$root/Cargo.toml" -p memres-benches --bench copies
python3 "$peers/copy_peers.py"
python3 "$root/benches/python/compare.py"
