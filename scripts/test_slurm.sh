#!/usr/bin/env bash
# Runs a command beside a private one-node Slurm, which listens on loopback only, and then stops it.
#   scripts/test_slurm.sh [COMMAND...]    (default: the tests that need it)
# It needs root, and Debian's slurmctld, slurmd, slurm-client and munge. Its GPUs are dummy files.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# In a network namespace of its own there is only loopback, whatever address a daemon binds to.
if [[ ! ${DYNFUSION_TEST_SLURM:-} ]]; then
  state=$(mktemp -d)
  trap 'rm -rf "$state"' EXIT
  DYNFUSION_TEST_SLURM=$state unshare --net "$0" "$@"
  exit
fi
state=$DYNFUSION_TEST_SLURM node=$(hostname -s)
ip link set lo up
ip address add 127.0.0.2/8 dev lo # glibc resolves no address while 127.0.0.1 is the only one
chmod 755 "$state"
mkdir "$state"/{controller,node}
export SLURM_CONF=$state/slurm.conf

cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=$node(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$state/munge.socket,cred_expire=5
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=1
GresTypes=gpu
NodeName=$node NodeAddr=127.0.0.1 CPUs=4 Gres=gpu:2
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=high Nodes=ALL PriorityTier=2
END
touch "$state"/gpu{0,1}
echo "Name=gpu File=$state/gpu[0-1]" >"$state/gres.conf"
mungekey --create --keyfile "$state/munge.key"

daemons=()
trap 'scancel --quiet --signal=KILL --user=root || true; kill "${daemons[@]}"; wait' EXIT
munged --foreground --force --key-file "$state/munge.key" --socket "$state/munge.socket" \
  --pid-file "$state/munged.pid" --seed-file "$state/munged.seed" 2>"$state/munged.log" &
daemons+=($!)
for daemon in slurmctld slurmd; do
  sleep 1
  "$daemon" -D >"$state/$daemon.log" 2>&1 &
  daemons+=($!)
done
until [[ $(sinfo --noheader --partition=low --format=%t) == idle ]]; do
  ((SECONDS < 30)) || { tail "$state"/*.log >&2; exit 1; }
  sleep 0.5
done

(($#)) || set -- "$root/.venv/bin/python" -m pytest "$root/tests/recipes/test_slurm.py"
"$@"
