#!/usr/bin/env bash
# Runs a Shoal node on each machine of a hosts file, over ssh. Every command is safe to repeat.
#
# Functions named remote_* run on a host: their text is sent with each call. A host keeps Shoal in
# ~/.local/share/shoal: venv/ is the installation, and cluster/ its default cluster folder.
set -euo pipefail

usage() {
    cat <<'END'
Usage: ./run_cluster.sh start|stop|status|logs HOSTS_FILE [OPTION...]

HOSTS_FILE has a [user@]host[:port] on each line, where the port is ssh's; # starts a comment.

  start    install this build where needed, send the config and key, start the nodes,
           and wait for a leader
  stop     stop the nodes, and keep their data
  status   say which nodes run, and list the cluster
  logs     print the end of each node's log

  --cluster DIR   the cluster folder on this machine; or set SHOAL_CLUSTER
  --wheels DIR    install from these wheels, for hosts that reach no package index.
                  `pip wheel . -w DIR` makes them
  --light         install without PyTorch, in under 1 GB. Such a host stores files and runs
                  converted models, and stays light until it is given --full
  --lines N       how much of each log; 50 by default
  --timeout TIME  how long to wait for a leader; 60s by default

SHOAL_SSH replaces the ssh command, as in SHOAL_SSH='ssh -i KEY' or 'ssh -F CONFIG'.
END
}

MAX_HOSTS=2000
PARALLEL_HOSTS=32
SOURCES=(actors bus cli client configs vision pyproject.toml README.md)
checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

fail() {
    printf 'Error: %s\n' "$1" >&2
    exit "${2:-1}"
}

# What a file or a host says is shown as text, with nothing in it for the terminal to act on.
printable() { LC_ALL=C tr -d '\000-\010\013-\037\177'; }

remote_setup() {
    set -euo pipefail
    umask 077
    root=${XDG_DATA_HOME:-$HOME/.local/share}/shoal
    export SHOAL_CLUSTER=$root/cluster
    shoal=$root/venv/bin/shoal
}

# Hosts that share one home folder share the installation, but each must stop its own node for it.
remote_build() { cat "$root/venv/build.$HOSTNAME" 2>/dev/null || true; }

# Reads a tar of wheels. The lock is for hosts that share one home folder.
remote_install() {
    local build=$1 offline=$2 python found="" from=() was_light=""
    mkdir -p "$root"
    wheels=$(mktemp -d "$root/wheels.XXXXXX")
    trap 'rm -rf "$wheels"' EXIT
    tar -x --no-same-owner -C "$wheels"
    exec 9>"$root/install.lock"
    flock 9
    if [[ -x $shoal ]]; then "$shoal" down >/dev/null 2>&1 9>&- || true; fi
    if grep -qsx "$build" "$root"/venv/build.*; then
        printf '%s\n' "$build" >"$root/venv/build.$HOSTNAME"
        return
    fi
    if grep -qs -- '-light$' "$root"/venv/build.*; then was_light=1; fi
    # A full installation does not become light by installing less, so it is made anew.
    if [[ $build == *-light && -z $was_light ]] || ! "$root/venv/bin/python" -m pip --version >/dev/null 2>&1; then
        for python in python3 python3.{14,13,12,11}; do
            if "$python" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))' 2>/dev/null; then
                found=$python
                break
            fi
        done
        [[ -n $found ]] || fail "it has no Python 3.11 to 3.14 on its PATH"
        "$found" -m venv --clear "$root/venv" >&2 ||
            fail "$found cannot make a virtual environment; on Debian, install python3-venv"
    fi
    rm -f "$root"/venv/build.*
    [[ -z $offline ]] || from=(--no-index --find-links "$wheels")
    local pip=("$root/venv/bin/python" -m pip --quiet --disable-pip-version-check)
    # Two builds can have one version number.
    "${pip[@]}" uninstall --yes shoal 2>/dev/null
    if [[ $build == *-light ]]; then
        "${pip[@]}" install --no-deps "${from[@]}" "$wheels"/this-build/shoal-*.whl >&2
        "$root/venv/bin/python" -P -m shoal.vision.installation >"$wheels/requirements"
        # Most modules are never imported, and Python compiles the others when they are.
        "${pip[@]}" install --no-compile --no-cache-dir --no-warn-conflicts "${from[@]}" \
            --requirement "$wheels/requirements" >&2
    else
        "${pip[@]}" install "${from[@]}" "$wheels"/this-build/shoal-*.whl >&2
    fi
    printf '%s\n' "$build" >"$root/venv/build.$HOSTNAME"
}

# Reads a tar of the cluster folder's files, so that the key is in no argument.
remote_configure() {
    local file
    mkdir -p "$SHOAL_CLUSTER"
    new=$(mktemp -d "$SHOAL_CLUSTER/new.XXXXXX")
    trap 'rm -rf "$new"' EXIT
    tar -x --no-same-owner -C "$new"
    chmod 600 "$new/cluster.key"
    if [[ -e $SHOAL_CLUSTER/cluster.key ]] && ! cmp -s {"$new","$SHOAL_CLUSTER"}/cluster.key; then
        fail "it has another cluster's key, in $SHOAL_CLUSTER. Use that cluster's folder here, or stop its node and remove that folder."
    fi
    for file in "$new"/*; do mv -f "$file" "$SHOAL_CLUSTER/"; done
}

remote_shoal() {
    [[ -x $shoal ]] || fail "Shoal is not installed there; run ./run_cluster.sh start"
    "$shoal" "$@"
}

remote_stop() {
    if [[ -x $shoal ]]; then "$shoal" down; else echo "Shoal is not installed there."; fi
}

remote_status() { remote_shoal node show "$1" --timeout 5s | sed -En 's/^Node +(.*[^ ]) *$/\1/p'; }

# on HOST_NUMBER FUNCTION ARGUMENT...
on() {
    local at=$1 script
    shift
    script="$(declare -f fail remote_{setup,build,install,configure,shoal,stop,status}); remote_setup; $(printf '%q ' "$@")"
    # Encoded, so that no login shell, whichever it is, reads any of it as its own syntax.
    "${ssh[@]}" ${ports[at]:+-p "${ports[at]}"} -- "${targets[at]}" \
        "bash -c 'eval \"\$(echo $(printf '%s' "$script" | base64 | tr -d '\n') | base64 -d)\"'"
}

read_hosts() {
    local file=$1 line number=0 key
    local pattern='^(([A-Za-z0-9_][A-Za-z0-9_.@-]*)@)?([A-Za-z0-9_][A-Za-z0-9_.-]*)(:([0-9]{1,5}))?$'
    local -A seen=()
    [[ -r $file && ! -d $file ]] || fail "cannot read the hosts file $file"
    head -c 1048577 -- "$file" >"$work/hosts"
    (($(wc -c <"$work/hosts") <= 1048576)) || fail "$file is over 1 MiB"
    if (($(tr -cd '\000' <"$work/hosts" | wc -c))); then
        fail "$file is UTF-16 or not text; save it as UTF-8"
    fi
    while IFS= read -r line; do
        number=$((number + 1))
        [[ -n $line ]] || continue
        if [[ ! $line =~ $pattern ]] || ((10#${BASH_REMATCH[5]:-22} < 1 || 10#${BASH_REMATCH[5]:-22} > 65535)); then
            fail "line $number of $file is not [user@]host[:port]: $(printable <<<"${line:0:80}")"
        fi
        key=${BASH_REMATCH[3],,}:$((10#${BASH_REMATCH[5]:-22}))
        [[ -z ${seen[$key]:-} ]] || fail "line $number of $file repeats the host of line ${seen[$key]}"
        seen[$key]=$number
        labels+=("$line") targets+=("${BASH_REMATCH[1]}${BASH_REMATCH[3]}") ports+=("${BASH_REMATCH[5]}")
        ((${#labels[@]} <= MAX_HOSTS)) || fail "$file has over $MAX_HOSTS hosts"
    done < <({ cat "$work/hosts" && echo; } | LC_ALL=C sed -E \
        's/\r$//; s/\r/\n/g; s/\xef\xbb\xbf|\xe2\x80\x8b//g; s/\xc2\xa0/ /g' |
        LC_ALL=C sed -E 's/#.*//; s/^[[:space:]]+|[[:space:]]+$//g')
    ((${#labels[@]})) || fail "$file lists no host"
}

find_shoal() {
    shoal=$checkout/.venv/bin/shoal
    [[ -x $shoal ]] || shoal=$(command -v shoal) ||
        fail "Shoal is not installed on this machine; in $checkout, run make .venv/installed"
    python=$(dirname "$(readlink -f "$shoal")")/python
    [[ -x $python ]] || python=python3
}

# Sets `folder`, and each host's entry in `hosts` and `names`. With --dry-run, it writes nothing.
name_nodes() {
    local at
    hosts=()
    for at in "${!targets[@]}"; do
        # The name may be an alias that only ssh knows.
        hosts+=("$("${ssh[@]}" -G ${ports[at]:+-p "${ports[at]}"} -- "${targets[at]}" 2>/dev/null |
            sed -n 's/^hostname //p' | grep . || echo "${targets[at]}")")
    done
    if ! "$shoal" init --json "$@" -- "${hosts[@]}" >"$work/nodes" 2>"$work/notes"; then
        cat "$work/notes" >&2
        exit 1
    fi
    mapfile -d '' names < <("$python" -c '
import json, sys
made = json.load(sys.stdin)
print(made["folder"], *(node["name"] for node in made["nodes"]), sep="\0", end="\0")' <"$work/nodes")
    folder=${names[0]} names=("${names[@]:1}")
}

# The build's id is a hash of its source, so that an unchanged host needs no wheel.
build_id() {
    (cd "$checkout" && find "${SOURCES[@]}" -type f ! -name '*.pyc' -print0 | LC_ALL=C sort -z |
        xargs -0 sha256sum | sha256sum | cut -c1-16)
}

build_wheel() {
    local pip=("$python" -m pip wheel --quiet --disable-pip-version-check --no-deps)
    [[ ! -d $work/this-build ]] || return 0
    # From a copy, which leaves no stale build/ in the checkout.
    mkdir -p "$work/source"
    tar -c -C "$checkout" --exclude=__pycache__ "${SOURCES[@]}" | tar -x -C "$work/source"
    [[ -z $wheels ]] || pip+=(--no-build-isolation)
    "${pip[@]}" --wheel-dir "$work/building" "$work/source" >&2 || fail "cannot build Shoal's wheel"
    mv "$work/building" "$work/this-build"
}

install_host() {
    local at=$1 wanted=$build installed files=(cluster.toml cluster.key) others=()
    installed=$(on "$at" remote_build)
    if [[ $size == light || ($size != full && $installed == *-light) ]]; then wanted+=-light; fi
    [[ ! -e $folder/charter ]] || files+=(charter)
    # First, so that a host of another cluster is left as it is.
    tar -c -h -C "$folder" --ignore-failed-read "${files[@]}" | on "$at" remote_configure
    if [[ $installed != "$wanted" ]]; then
        printf '%s: installing; the first time, that takes minutes\n' "${labels[at]}" >&3
        (flock 9 && build_wheel) 9>"$work/build.lock"
        [[ -z $wheels ]] || others=(--exclude='./shoal-*' -C "$wheels" .)
        tar -c -h -C "$work" this-build "${others[@]}" |
            on "$at" remote_install "$wanted" "${wheels:+offline}"
    fi
}

start_host() { on "$1" remote_shoal node start "${names[$1]}"; }
stop_host() { on "$1" remote_stop; }
status_host() { on "$1" remote_status "${names[$1]}"; }
logs_host() { on "$1" remote_shoal node logs "${names[$1]}" --lines "$lines"; }

# Runs FUNCTION in parallel for the hosts numbered in `good`, and moves those that fail to `bad`.
on_every_host() {
    local at asked=("${good[@]}")
    good=()
    rm -f "$work"/*.done
    set -m # a process group for each host, which `end_jobs` can end whole
    for at in "${asked[@]}"; do
        while (($(jobs -rp | wc -l) >= PARALLEL_HOSTS)); do wait -n || true; done
        { "$1" "$at"; touch "$work/$at.done"; } 3>&2 </dev/null >"$work/$at.out" 2>"$work/$at.err" &
    done
    set +m
    wait
    for at in "${asked[@]}"; do
        if [[ -e $work/$at.done ]]; then
            good+=("$at")
            label "$at" "" <"$work/$at.out"
        else
            bad+=("$at")
            { grep . "$work/$at.err" || echo "it gave no reason"; } | tail -n 4 |
                sed 's/^Error: //' | label "$at" "failed: " >&2
        fi
    done
}

label() {
    local line lead=$2
    while IFS= read -r line; do
        printf '%s: %s%s\n' "${labels[$1]}" "$lead" "$line"
        lead=${lead//?/ }
    done < <(printable)
}

# From a host, since this machine may reach the hosts by ssh alone.
list_cluster() {
    ((${#good[@]} == 0)) || on "${good[0]}" remote_shoal "$@" </dev/null | printable
}

# choose_founder STARTED_NODE...
# A copy of the charter waits for every node. `init` on the first host that runs lets it do with a
# majority; but not if a node that an earlier call started is missing, which may hold the cluster.
choose_founder() {
    printf '%s\n' "$@" | tee -a "$folder/charter.started" >"$work/started"
    if ! grep -qvxFf "$work/started" "$folder/charter.started"; then
        list_cluster init -- "${hosts[good[0]]}" >/dev/null 2>&1 || true
    fi
}

start() {
    local at started=()
    [[ -z $wheels || -d $wheels ]] || fail "--wheels: $wheels is not a folder" 2
    [[ -z $wheels ]] || wheels=$(cd "$wheels" && pwd)
    name_nodes
    build=$(build_id)
    # No node starts while another host runs an older release, whose nodes would turn it away.
    on_every_host install_host
    on_every_host start_host
    for at in "${good[@]}"; do started+=("${names[at]}"); done
    ((${#bad[@]} == 0)) || timeout=${timeout:-20s}
    ((${#good[@]})) || return 0
    [[ ! -e $folder/charter ]] || choose_founder "${started[@]}"
    list_cluster node wait --timeout "${timeout:-60s}" "${started[@]}" || is_down=1
    # Once the cluster exists, no host that loses its disk may found another.
    if ((!is_down)) || list_cluster node ls --timeout 2s >/dev/null 2>&1; then
        rm -f "$folder"/charter{,.origin,.started}
    fi
}

main() {
    local command="" hosts_file="" at failed=()
    wheels="" size="" lines=50 timeout="" is_down=0 labels=() targets=() ports=()
    while (($#)); do
        case $1 in
        -h | --help) usage && exit ;;
        --light | --full) size=${1#--} && shift ;;
        --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" ;;
        --cluster | --wheels | --lines | --timeout)
            (($# > 1)) || fail "$1 needs a value" 2
            if [[ $1 == --cluster ]]; then export SHOAL_CLUSTER=$2; else printf -v "${1#--}" %s "$2"; fi
            shift 2
            ;;
        -*) fail "there is no option $1; see ./run_cluster.sh --help" 2 ;;
        *)
            [[ -z $hosts_file ]] || fail "one hosts file is enough; see ./run_cluster.sh --help" 2
            if [[ -z $command ]]; then command=$1; else hosts_file=$1; fi
            shift
            ;;
        esac
    done
    if [[ ! $command =~ ^(start|stop|status|logs)$ || -z $hosts_file ]]; then
        usage >&2
        exit 2
    fi
    [[ $lines =~ ^[0-9]{1,5}$ ]] || fail "--lines takes a number" 2
    [[ ${timeout:-1} =~ ^[0-9]+(\.[0-9]+)?[smh]?$ ]] || fail "--timeout takes a time, such as 90s" 2
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    # Ctrl-C does not reach a script's background jobs by itself.
    trap 'trap - INT TERM; end_jobs; exit 130' INT TERM
    read -r -a ssh <<<"${SHOAL_SSH:-ssh}"
    # With many hosts at once, nobody could answer a prompt.
    ssh+=(-T -o BatchMode=yes -o ConnectTimeout=10 -o ServerAliveInterval=10)
    read_hosts "$hosts_file"
    good=("${!targets[@]}") bad=()
    [[ $command == stop ]] || find_shoal
    case $command in
    start) start ;;
    stop) on_every_host stop_host ;;
    status)
        name_nodes --dry-run
        on_every_host status_host
        list_cluster node ls --timeout "${timeout:-5s}" || is_down=1
        ;;
    logs)
        name_nodes --dry-run
        on_every_host logs_host
        ;;
    esac
    for at in "${bad[@]}"; do failed+=("${labels[at]}"); done
    ((${#failed[@]} == 0)) || fail "${#failed[@]} of ${#labels[@]} hosts failed: ${failed[*]}"
    return "$is_down"
}

end_jobs() {
    local child
    for child in $(jobs -p); do kill -- "-$child" 2>/dev/null || true; done
}

main "$@"
