#!/usr/bin/env bash
# Train on every host of a Cloud TPU slice. The same command again resumes, given an output in gs://.
#
#   tools/launch_tpu.sh NAME ZONE CONFIG [key=value ...]
#
# It returns once the job has started. On each host the job runs apart from ssh, and logs to ~/.jaxrl-llm/train.log.
# Each host needs jaxrl-llm on its login PATH, and the config with its data at the same path. docs/how-to/scale.md shows how.
set -euo pipefail
if [ $# -lt 3 ]; then
  echo "usage: $0 NAME ZONE CONFIG [key=value ...]" >&2
  exit 2
fi
name=$1 zone=$2
shift 2

# These two functions run on each host.
supervise() {
  echo "Started at $(date): $*"
  "$@" &
  echo $! > ~/.jaxrl-llm/pid
  wait $!
  local status=$?
  echo "Ended at $(date) with status $status."
  rm ~/.jaxrl-llm/pid
}

start() {
  local launch=$1 state=~/.jaxrl-llm
  shift
  trap '' HUP
  if ! command -v "$1" > /dev/null; then
    echo "$HOSTNAME: $1 is not on the login PATH. Install it on every host." >&2
    return 1
  fi
  mkdir -p "$state" || return
  # gcloud runs the command again when a connection drops, and by then the job may even have ended.
  if [ "$(cat "$state/launch" 2> /dev/null)" = "$launch" ]; then
    return 0
  fi
  # The job inherits the lock, which therefore lasts exactly as long as the job does.
  exec 9> "$state/lock"
  if ! flock --nonblock 9; then
    echo "$HOSTNAME: a job is already running, so none was started. To stop it: kill \$(cat $state/pid)" >&2
    return 1
  fi
  echo "$launch" > "$state/launch"
  PYTHONUNBUFFERED=1 setsid --wait bash -c "$(declare -f supervise); supervise \"\$@\" &" supervise "$@" \
    < /dev/null >> "$state/train.log" 2>&1
}

# Quoted twice, for ssh's shell and for the login shell, so that every argument arrives as it was typed.
arguments=$(printf '%q ' "$(date +%s)-$$" jaxrl-llm train "$@" distributed=true)
script="$(declare -f supervise start); start $arguments"
ssh=(gcloud compute tpus tpu-vm ssh "$name" --zone="$zone" --worker=all)
"${ssh[@]}" --command="bash -lc $(printf '%q' "$script")"

echo "The job has started. To follow it, and to stop it with a checkpoint:"
echo "  $(printf '%q ' "${ssh[@]}")--command='tail -f ~/.jaxrl-llm/train.log'"
echo "  $(printf '%q ' "${ssh[@]}")--command='kill \$(cat ~/.jaxrl-llm/pid)'"
