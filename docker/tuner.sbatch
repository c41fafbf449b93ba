#!/bin/bash
# Runs one study as a SLURM job that is requeued until the study finishes. See docs/slurm.md.
# With tuner's environment active:
#   sbatch --nodes=2 --gpus-per-node=4 --cpus-per-task=16 docker/tuner.sbatch study.yaml [--set KEY=VALUE]...
# SLURM runs a copy of this file, so it cannot source other files.
#SBATCH --job-name=tuner
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

received_signal=''
trap 'received_signal=${received_signal:-USR1}' USR1
trap 'received_signal=TERM' TERM INT

MAX_KILL_RETRIES=5
LEASE_DURATION_SECONDS=300
LEASE_RENEWAL_SECONDS=10
SNAPSHOT_INTERVAL_SECONDS=60
RAY_START_TIMEOUT_SECONDS=300

exit_with_error() {
    echo "error: $2" >&2
    exit "$1"
}

is_running() {
    kill -0 "$1" 2>/dev/null
}

# The lease gives one job the right to replace the shared database. It needs only an atomic rename,
# since flock is local to a node on some file systems.
#
# $lease_root holds at most one directory, named after the holder's random token. The holder stages
# every write in that directory and publishes it by a rename. Deleting the directory revokes the
# lease and makes those renames fail, so a job that was paused at any point cannot write afterwards.

# Writes lease.json into the directory $1, which is never created here.
write_lease() {
    python -ISc '
import json, os, socket, sys, time
print(json.dumps({
    "holder": "SLURM job " + os.environ["SLURM_JOB_ID"],
    "host": socket.gethostname(),
    "pid": int(sys.argv[1]),
    "slurm_cluster": os.environ.get("SLURM_CLUSTER_NAME", ""),
    "slurm_job_id": os.environ["SLURM_JOB_ID"],
    "expires_at": int(time.time()) + int(sys.argv[2]),
}))' $$ "$LEASE_DURATION_SECONDS" >"$1/lease.partial" && mv -f "$1/lease.partial" "$1/lease.json"
}

# Prints the holder of the lease directory $1, or nothing if that lease may be revoked.
get_live_holder() {
    python -ISc '
import json, os, pathlib, subprocess, sys, time
try:
    lease = json.loads(pathlib.Path(sys.argv[1], "lease.json").read_text())
except (FileNotFoundError, ValueError):
    sys.exit()
if lease["expires_at"] < time.time():
    sys.exit()
job_id = lease["slurm_job_id"]
if job_id and lease["slurm_cluster"] == os.environ.get("SLURM_CLUSTER_NAME", ""):
    if job_id == os.environ["SLURM_JOB_ID"]:
        sys.exit()
    # PrivateData can hide a live job, so only a reported state counts as evidence.
    command = ["squeue", "--noheader", "--states=all", "--format=%T", "--jobs", job_id]
    state = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    if state in {"CANCELLED", "COMPLETED", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "TIMEOUT"}:
        sys.exit()
print(lease["holder"], "on", lease["host"])' "$1"
}

exit_database_in_use() {
    exit_with_error 1 "$shared_database is in use by $1; wait for it, or give each job its own TUNER_HOME"
}

acquire_lease() {
    local token directory holder
    token=$(generate_token 16)
    lease_candidate=$TUNER_HOME/.studies.db.lease-$token
    mkdir -p "$lease_candidate/$token"
    write_lease "$lease_candidate/$token"
    for _ in 1 2 3; do
        # rename(2) replaces a directory only if it is empty, so exactly one contender succeeds.
        if python -ISc 'import os, sys; os.rename(*sys.argv[1:])' "$lease_candidate" "$lease_root" 2>/dev/null; then
            lease_directory=$lease_root/$token
            return
        fi
        for directory in "$lease_root"/*/; do
            holder=$(get_live_holder "$directory")
            if [[ -n $holder ]]; then exit_database_in_use "$holder"; fi
            rm -rf "$directory" || true
        done
    done
    exit_with_error 1 "the lease $lease_root cannot be acquired; check its permissions, or delete it if no job is running"
}

is_lease_revoked() {
    [[ -n $lease_directory && ! -d $lease_directory ]]
}

publish_snapshot() {
    [[ -n $lease_directory && -e $live_database ]] || return 0
    # The snapshot module creates missing directories, so it must not write into the lease's.
    python -Pm tuner.store.snapshot "$live_database" "$local_directory/snapshot.db" &&
        cp "$local_directory/snapshot.db" "$lease_directory/studies.db" &&
        sync "$lease_directory/studies.db" &&
        mv -f "$lease_directory/studies.db" "$shared_database"
}

# Copies the shared database to this node's disk and points TUNER_DB at the copy.
check_out_database() {
    local flock_status=0
    mkdir -p "$shared_database-locks"
    exec 9>>"$shared_database.loan"
    # Any status but 75 means that the file system has no flock, and the lease alone applies.
    flock --wait 3 --conflict-exit-code 75 9 || flock_status=$?
    if ((flock_status == 75)); then
        local holder
        holder=$(<"$shared_database.loan")
        exit_database_in_use "${holder:-a tuner command}"
    fi
    acquire_lease
    echo "SLURM job $SLURM_JOB_ID" >"$shared_database.loan"
    # With the study locks in the shared directory, `tuner status` elsewhere sees a live driver.
    ln -s "$shared_database-locks" "$live_database-locks"
    if [[ -e $shared_database ]]; then
        python -Pm tuner.store.snapshot "$shared_database" "$live_database"
    fi
    export TUNER_DB=sqlite:///$live_database
}

generate_token() {
    od --address-radix=n --format=x1 --output-duplicates --read-bytes="$1" /dev/urandom | tr -d ' \n'
}

# Replaces this process with a Ray node whose files are in the directory $1.
exec_ray_node() {
    # Ray makes its --temp-dir world-writable, so that is a subdirectory of the private $1.
    # Port 0 selects free ports, since other jobs may share the node.
    exec python -Pm ray.scripts.scripts start --block --temp-dir="$1/ray" --num-cpus="$cpu_count" \
        --object-store-memory=268435456 --min-worker-port=0 --max-worker-port=0 \
        --dashboard-agent-listen-port=0 "${@:2}" >/dev/null
}

wait_for_ray_head() {
    local deadline=$((SECONDS + RAY_START_TIMEOUT_SECONDS))
    until (: <>"/dev/tcp/$head_ip/$head_port") 2>/dev/null; do
        ((SECONDS < deadline)) || exit_with_error 1 \
            "$SLURMD_NODENAME cannot connect to the Ray head at $head_ip:$head_port after $RAY_START_TIMEOUT_SECONDS s"
        sleep 1
    done
}

# srun runs this on every node of the allocation.
# shellcheck disable=SC2317
run_ray_worker() {
    [[ $SLURMD_NODENAME != "$head_node" ]] || return 0
    export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-}
    wait_for_ray_head
    ray_directory=$(mktemp -d /tmp/tuner-XXXXXX)
    trap 'rm -rf "$ray_directory"' EXIT
    # SLURM signals Ray too. The handler keeps this shell alive until Ray has exited.
    trap 'exit 143' TERM
    # Ray gives a node a fixed 30 s to start, which a busy machine can exceed.
    for _ in 1 2 3; do
        (exec_ray_node "$ray_directory" --address="$head_ip:$head_port") && return
    done
    return 1
}

start_ray_cluster() {
    local peer_node peer_address endpoint client_port user_base
    head_node=$SLURMD_NODENAME
    peer_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | grep -vxF "$head_node" | sed -n 1p)
    peer_address=$(scontrol show node "$peer_node" | grep -oP 'NodeAddr=\K\S+')
    # The head's address is the one that routes to another node. A UDP connect sends no packet.
    endpoint=$(python -ISc '
import socket, sys
route = socket.socket(type=socket.SOCK_DGRAM)
route.connect((sys.argv[1], 1))
listeners = [socket.create_server(("", 0)) for _ in range(2)]
print(route.getsockname()[0], *(listener.getsockname()[1] for listener in listeners))' "$peer_address")
    read -r head_ip head_port client_port <<<"$endpoint"

    # The token is passed in the environment only: command lines are visible to other users.
    RAY_AUTH_TOKEN=$(generate_token 32)
    export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_worker_niceness=0
    export RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0
    export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:1
    # Not under SLURM_TMPDIR, whose path may be too long for a Unix socket.
    ray_directory=$(mktemp -d /tmp/tuner-XXXXXX)
    # Without this file in its HOME, the head queries the cloud providers' metadata addresses.
    echo '{}' >"$ray_directory/ray_bootstrap_config.yaml"
    user_base=$(python -Pc 'import site; print(site.getuserbase())')
    (
        exec 9>&-
        export PYTHONUSERBASE=$user_base XDG_CACHE_HOME=${XDG_CACHE_HOME:-$HOME/.cache}
        HOME=$ray_directory exec_ray_node "$ray_directory" --head --include-dashboard=false \
            --node-ip-address="$head_ip" --port="$head_port" --ray-client-server-port="$client_port"
    ) &
    head_pid=$!
    srun --export=ALL --nodes="$node_count" --ntasks="$node_count" --ntasks-per-node=1 \
        --cpus-per-task="$cpu_count" --kill-on-bad-exit=0 --wait=0 bash -c "set -eu
        $(declare -p head_node head_ip head_port cpu_count RAY_START_TIMEOUT_SECONDS)
        $(declare -f exit_with_error exec_ray_node wait_for_ray_head run_ray_worker)
        run_ray_worker" 9>&- &
}

# Replaces this process with the driver.
exec_driver() {
    if ((node_count == 1)); then exec python -Pm tuner run "$@" --set "resources.cpus=$cpu_count"; fi
    wait_for_ray_head
    # The driver's checks of resources and shared files must cover every node.
    python -Pc '
import sys, time, ray
expected_count, timeout_seconds = map(int, sys.argv[2:])
ray.init(sys.argv[1], logging_level="ERROR", log_to_driver=False)
deadline = time.monotonic() + timeout_seconds
while (count := sum(node["Alive"] for node in ray.nodes())) < expected_count:
    if time.monotonic() > deadline:
        sys.exit(f"error: {count} of {expected_count} nodes joined Ray in {timeout_seconds} s")
    time.sleep(0.5)' "$head_ip:$head_port" "$node_count" "$RAY_START_TIMEOUT_SECONDS"
    exec python -Pm tuner run "$@" --address "$head_ip:$head_port"
}

# Renews the lease and publishes snapshots until the driver exits.
supervise_driver() {
    local next_renewal=0 next_snapshot=$((SECONDS + 10))
    while is_running "$driver_pid"; do
        if is_lease_revoked; then
            kill -KILL "$driver_pid" 2>/dev/null || true
            return
        fi
        if [[ -n $head_pid ]] && ! is_running "$head_pid"; then is_head_lost=true; fi
        # Results are files in TUNER_HOME, so the driver can be stopped at any moment.
        if [[ -n $received_signal ]] || $is_head_lost; then kill -TERM "$driver_pid" 2>/dev/null || true; fi
        # A failed write, on a full disk for example, leaves the previous file in place.
        if [[ -n $lease_directory ]] && ((SECONDS >= next_renewal)); then
            write_lease "$lease_directory" || true
            next_renewal=$((SECONDS + LEASE_RENEWAL_SECONDS))
        fi
        if ((SECONDS >= next_snapshot)); then
            publish_snapshot || true
            next_snapshot=$((SECONDS + SNAPSHOT_INTERVAL_SECONDS))
        fi
        sleep 1 9>&- || true
    done
}

# Requeues the job after the time limit or a kill. An error or scancel ends it.
requeue_if_interrupted() {
    # SLURM_RESTART_COUNT also counts time limits and preemptions, so kills have their own counter.
    local kill_count=0 kill_count_file=$TUNER_HOME/.slurm-$SLURM_JOB_ID.kills reason=''
    if ((${SLURM_RESTART_COUNT:-0} > 0)) && [[ -s $kill_count_file ]]; then
        kill_count=$(<"$kill_count_file")
    fi
    rm -f "$kill_count_file"
    if ((exit_code == 0)) || [[ $received_signal == TERM ]]; then return; fi
    if [[ $received_signal == USR1 ]]; then
        # The exit code varies: Ray aborts with 134 if SIGTERM arrives while it starts.
        reason="its time limit is near"
    elif ((exit_code == 137)) || $is_head_lost; then
        ((++kill_count <= MAX_KILL_RETRIES)) || exit_with_error "$exit_code" \
            "job $SLURM_JOB_ID was killed $kill_count times and is not requeued; check its memory limit (--mem)"
        reason="it was killed (retry $kill_count of $MAX_KILL_RETRIES)"
    else
        return 0
    fi
    echo "$kill_count" >"$kill_count_file"
    echo "Requeueing job $SLURM_JOB_ID: $reason." >&2
    scontrol requeue "$SLURM_JOB_ID"
}

# SLURM ends the remaining processes, including the other nodes' Ray workers, when the job ends.
# shellcheck disable=SC2317
clean_up() {
    local pid
    # Ray has no state to save, and its processes exit when their parent does.
    for pid in $dashboard_pid $head_pid; do
        { kill -KILL "$pid" && wait "$pid"; } 2>/dev/null || true
    done
    rm -rf "$lease_directory" "$lease_candidate" "$local_directory" "$ray_directory" || true
}

(($#)) || exit_with_error 2 "no study was given; usage: sbatch tuner.sbatch study.yaml"
python -Pc 'import tuner' 2>/dev/null ||
    exit_with_error 2 "python cannot import tuner; activate tuner's environment before sbatch"

TUNER_HOME=$(realpath -m "${TUNER_HOME:-tuner-runs}")
export TUNER_HOME
mkdir -p "$TUNER_HOME"
# SLURM lists the GPUs that it allocated. Ray would otherwise use all the node's GPUs and CPUs.
export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-}
cpu_count=${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}
node_count=$SLURM_JOB_NUM_NODES
shared_database=$TUNER_HOME/studies.db
lease_root=$shared_database.lease
lease_directory='' lease_candidate='' ray_directory='' head_pid='' dashboard_pid='' is_head_lost=false
local_directory=$(mktemp -d -p "${SLURM_TMPDIR:-/tmp}" tuner-slurm-XXXXXX)
live_database=$local_directory/studies.db
trap clean_up EXIT

# A TUNER_DB that the user set, such as a PostgreSQL server, is used as it is.
if [[ -z ${TUNER_DB:-} ]]; then check_out_database; fi
if ((node_count > 1)); then start_ray_cluster; fi
(
    exec 9>&-
    exec_driver "$@"
) &
driver_pid=$!
if [[ -n ${TUNER_DASHBOARD_PORT:-} ]]; then
    echo "Dashboard: ssh -J LOGIN_NODE -L 8080:127.0.0.1:$TUNER_DASHBOARD_PORT $(hostname)" >&2
    python -Pm tuner dashboard --port "$TUNER_DASHBOARD_PORT" >/dev/null 9>&- &
    dashboard_pid=$!
fi

supervise_driver
# No signal may interrupt the final snapshot.
trap '' USR1 TERM INT
exit_code=0
wait "$driver_pid" || exit_code=$?
if is_lease_revoked; then
    exit_with_error 1 "job $SLURM_JOB_ID lost its lease on $shared_database to another writer and stops without a snapshot"
fi
publish_snapshot
requeue_if_interrupted
exit "$exit_code"
