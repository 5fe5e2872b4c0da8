# shellcheck shell=bash
# v5e: a node of the Cloud TPU API, since Compute Engine does not offer this generation.

DATA_DISK=
if ((DISK_GB > 100)); then # This API fixes the boot disk at 100 GB.
  ((HOSTS == 1)) || die 2 "DISK_GB must be 100 on $TPU: a v5e slice of several hosts takes no writable disk"
  DATA_DISK=/dev/disk/by-id/google-persistent-disk-1
fi
DISK=$SLICE-data

create_slice() {
  local node=("${create_flags[@]}")
  [[ $SPOT == 0 ]] || node+=(--spot)
  if [[ $DATA_DISK ]]; then
    cloud disks create "$DISK" "--zone=$ZONE" "--size=${DISK_GB}GB" --type=pd-balanced || return
    node+=("--data-disk=source=projects/$PROJECT/zones/$ZONE/disks/$DISK,mode=read-write")
  fi
  cloud tpus tpu-vm create "$SLICE" "--zone=$ZONE" "--accelerator-type=v5litepod-$CHIPS" \
    --version=v2-alpha-tpuv5-lite "${node[@]}"
}

# The disk goes whatever DISK_GB says now: it may have said something else at creation.
delete_slice() { remove tpus tpu-vm delete "$SLICE" "--zone=$ZONE" && remove disks delete "$DISK" "--zone=$ZONE"; }

read_state() {
  local state
  state=$(cloud_or_missing tpus tpu-vm describe "$SLICE" "--zone=$ZONE" '--format=value(state)') || return
  case $state in
    READY) echo up ;;
    CREATING | STARTING | RESTARTING) echo starting ;;
    '' | STATE_UNSPECIFIED) return 1 ;;
    *) echo down ;;
  esac
}

list_workers() { seq 0 $((HOSTS - 1)); }

# One worker a call: --worker=all would share one standard input among them.
ssh_to() { cloud tpus tpu-vm ssh "$SLICE" "--zone=$ZONE" "--worker=$1" "${@:2}"; }
