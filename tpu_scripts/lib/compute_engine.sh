# shellcheck shell=bash
# v6e: a managed instance group in Compute Engine, of one VM or of several joined by a workload policy.

DATA_DISK= # The boot disk takes any size.
REGION=${ZONE%-*}
PART=$SLICE-$ZONE # Templates are global and policies regional, so their names carry the zone.

create_slice() {
  local template=("${create_flags[@]}") group=("--zone=$ZONE") topology
  [[ $SPOT == 0 ]] || template+=(--provisioning-model=SPOT --instance-termination-action=STOP)
  cloud instance-templates create "$PART" "--machine-type=ct6e-standard-$((CHIPS / HOSTS))t" \
    --image-project=ubuntu-os-accelerator-images --image-family=ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e \
    "--boot-disk-size=${DISK_GB}GB" --boot-disk-type=hyperdisk-balanced --maintenance-policy=TERMINATE \
    "${template[@]}" || return
  if ((HOSTS > 1)); then
    case $CHIPS in
      16) topology=4x4 ;; 32) topology=4x8 ;; 64) topology=8x8 ;; 128) topology=8x16 ;; 256) topology=16x16 ;;
    esac
    cloud resource-policies create workload-policy "$PART" "--region=$REGION" --type=high-throughput \
      "--accelerator-topology=$topology" || return
    group+=(--target-size-policy-mode=bulk "--workload-policy=projects/$PROJECT/regions/$REGION/resourcePolicies/$PART")
  fi
  cloud instance-groups managed create "$SLICE" "--template=$PART" "--size=$HOSTS" \
    --default-action-on-vm-failure=do-nothing "${group[@]}"
}

delete_slice() {
  remove instance-groups managed delete "$SLICE" "--zone=$ZONE" &&
    remove instance-templates delete "$PART" &&
    { ((HOSTS == 1)) || remove resource-policies delete "$PART" "--region=$REGION"; }
}

instances() { cloud_or_missing instance-groups managed list-instances "$SLICE" "--zone=$ZONE" "--format=$1"; }

read_state() {
  local rows
  rows=$(instances 'csv[no-heading](instanceStatus,currentAction)') || return
  # A VM that waits for capacity and one that vanished both have no status: the action tells them apart.
  awk -F, -v hosts="$HOSTS" '
    $1 == "RUNNING" { running++; next }
    NF && $1 !~ /^(PENDING|PROVISIONING|STAGING)$/ && $2 !~ /^CREATING/ { down++ }
    END { print (down ? "down" : running == hosts ? "up" : "starting") }' <<<"$rows"
}

list_workers() {
  if dry; then seq -f "$SLICE-vm%g" 0 $((HOSTS - 1)); else instances 'value(name)' | sort; fi
}

ssh_to() { cloud ssh "$1" "--zone=$ZONE" "${@:2}"; }
