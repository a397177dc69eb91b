#!/usr/bin/env bash
# Times each allocator, adaptor and source beside RMM's, with 1 and 16 threads. It takes four minutes.
# Usage: MEMRES_LIB=libmemres.so [CLOSURES_LIB=libmemres_closures.so] adaptors.sh BUILD_DIR     ONLY=REGEX as in run.sh.
# CLOSURES_LIB is the library from `cargo build --release -p memres-closures`.
set -uo pipefail
build=${1:?usage: adaptors.sh BUILD_DIR}
source "$(dirname "$(realpath "$0")")/rows.sh"
export TIME_ONLY=1

theirs() { row "$workload" "rmm-$1" "$build/rmm.so" "$1"; }
both() { theirs "$1"; ours "$workload" "$1" "$2"; }

for workload in random:100:1e6 threads:16; do
  both pool "pool(device)"
  both fixed "fixed(device, block=1MiB)"
  both binning "bins(pool(device), min=256, max=4MiB)"
  both align "align(pool(device), to=4KiB)"
  both limit "limit(pool(device), max=40GiB)"
  both stats "stats(pool(device))"
  both log "log(pool(device), path=$build/memres-log.csv)"
  both track "track(pool(device))"
  for name in callbacks oom-handler; do MEMRES_LIB=${CLOSURES_LIB:-} both "$name" "$name"; done
  ours "$workload" trace "trace(pool(device))"
  ours "$workload" fallback "fallback(pool(device), pool(managed))"
  ours "$workload" three-light "trace(stats(limit(pool(device), max=40GiB)))"
  ours "$workload" three-heavy "track(stats(limit(pool(device), max=40GiB)))"
done
workload=random:100:1e6
both async async
# The referee cannot call reset, so the region holds all of its passes.
ours "$workload" bump "bump(device, size=30GiB)"

# Layers that call the driver for each block get a short churn: 20 live blocks of up to 1 MB, replaced 400 times.
workload=$build/short-churn.csv
awk 'BEGIN { for (i = 0; i < 420; i++) {
  if (i >= 20) print "1,0,free," i - 20 ",1,1"
  print "1,0,allocate," i "," 256 + i * 104729 % 1000000 ",1" } }' > "$workload"
for source in device pinned managed; do both "$source" "$source"; done
both prefetch "prefetch(pool(managed, max=4GiB))"
ours "$workload" prefetch-initial "prefetch(pool(managed, initial=2GiB, max=4GiB))"
ours "$workload" guard "guard(pool(device))"
workload=threads:16
both prefetch "prefetch(pool(managed, max=4GiB))"
