#!/usr/bin/env bash
# The half that runs on each VM: worker.sh ACTION [ARGUMENT ...]. An action may arrive twice, if ssh was cut off.

set -euo pipefail
exec 2>&1
readonly FAILED=3 BUSY=4 # As in common.sh. Any other status asks for a retry.
SELF=$(realpath "$0")
WORK=$HOME/jaxrlhf-work
mkdir -p "$WORK"
cd "$WORK"
# Everything large stays under WORK, which is where a data disk is mounted.
export XDG_CACHE_HOME=$WORK/cache HF_HOME=$WORK/cache/huggingface TMPDIR=$WORK/tmp

# The run holds this lock for as long as it lives. Unlike a process ID, a lock cannot outlast a reboot.
running() { ! flock --shared --nonblock lock true; }
refuse_if_running() { if running; then echo "a run is in progress"; exit "$BUSY"; fi; }

do_mount() {
  mountpoint -q "$WORK" && return
  sudo blkid "$1" || sudo mkfs.ext4 -q -m 0 "$1" || exit "$FAILED"
  sudo mount -o discard,defaults "$1" "$WORK" || exit "$FAILED"
  sudo chown "$(id -u)" "$WORK"
}

do_install() {
  refuse_if_running
  rm -rf source
  mkdir -p source tmp
  tar -xzf - -C source
  # The images come with Python 3.10. uv fetches a newer one without apt, whose lock is often held after boot.
  PATH=$WORK/uv:$PATH
  command -v uv >/dev/null || curl -fsSL https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL=$WORK/uv sh
  # The environment is made anew, so that no older Python or library stays in it. uv's cache makes that quick.
  rm -rf venv
  uv venv --python "$(<source/.python-version)" venv
  cd source
  uv pip install --quiet --python ../venv/bin/python -c constraints.txt '.[tpu,tensorboard,wandb]' ||
    exit "$FAILED"
  echo installed
}

# start ID CONFIG [OVERRIDE ...]. The input is the two tokens, then the config folder.
do_start() {
  [[ $(cat id 2>/dev/null) == "$1" ]] && return
  refuse_if_running
  [[ -x venv/bin/jaxrlhf ]] || { echo "jaxrlhf is not installed: run install.sh"; exit "$FAILED"; }
  local name value
  for name in HF_TOKEN WANDB_API_KEY; do
    IFS= read -r -d '' value
    [[ -z $value ]] || export "$name=$value"
  done
  mkdir -p config
  tar -xzf - -C config # Over the old files: a relative output_dir is in here too.
  exec 9>lock
  flock --wait 5 9 || exit "$BUSY"
  rm -f status pid
  echo "$1" >id
  echo "--- launch $1" >>log
  setsid nohup bash "$SELF" run "${@:2}" </dev/null >>log 2>&1 &
  echo started
}

do_run() {
  trap : TERM # A shutdown signals every process, and this one has to stay to record the status.
  local status=0
  (echo "$BASHPID" >pid && cd config && PYTHONUNBUFFERED=1 exec ../venv/bin/jaxrlhf train "$@" 9>&-) || status=$?
  echo "--- exit status $status"
  echo "$status" >status
}

# Prints running, the exit status, or lost if a reboot left none.
do_status() {
  if running; then echo "state running"; elif [[ -s status ]]; then echo "state $(<status)"; else echo "state lost"; fi
}

do_tail() { tail -n 40 "$@" log || exit "$FAILED"; }

do_follow() {
  if running && [[ -s pid ]]; then do_tail --follow "--pid=$(<pid)" --sleep-interval=0.2; else do_tail; fi
}

do_stop() {
  if running; then kill -TERM "$(<pid)"; fi
  flock --shared lock echo stopped
}

"do_$1" "${@:2}"
