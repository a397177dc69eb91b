# Sourced by the scripts that print the referee's rows, once they have set $build.
# Times differ widely between processes, so a row has the medians of PROCESSES of them, by default 3.
export RMM_LOG_FILE=$build/rmm-log.csv

row() { # workload, label, library, description
  [[ "${1##*/} $2" =~ ${ONLY:-.} ]] || return 0
  printf '%-28s %-24s ' "$(basename "$1" .csv)" "$2"
  for _ in $(seq "${PROCESSES:-3}"); do
    timeout 40 "$build/referee" "$3" "$4" "$1" 2>/dev/null
    (($? <= 1)) || echo "FAILED: crashed or timed out"
  done | medians
}

# Prints the median of each column, or the first failure.
medians() {
  python3 -c '
import statistics, sys
rows = sys.stdin.read().splitlines()
def median(words): return statistics.median_low((float(word), word) for word in words)[1] if len(set(words)) > 1 else words[0]
print(next((row for row in rows if "FAILED" in row), None) or " ".join(map(median, zip(*map(str.split, rows)))))'
}
ours() { [[ -z ${MEMRES_LIB:-} ]] || row "$1" "memres-$2" "$MEMRES_LIB" "$3"; }
