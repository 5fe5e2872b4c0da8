"""A stand-in for gcloud. Resources are files under $CLOUD, and each VM is a folder in which its commands run."""

import fcntl
import json
import os
import shutil
import sys
from pathlib import Path

CLOUD = Path(os.environ["CLOUD"])

# A subset of the flags of gcloud 588.0.0, `!` if this stand-in requires it, with the choices where there are any.
FLAGS = {
    "instance-templates create": "machine-type! image-project! image-family! boot-disk-size boot-disk-type scopes "
    "maintenance-policy=MIGRATE|TERMINATE provisioning-model=SPOT|STANDARD instance-termination-action=DELETE|STOP "
    "service-account network",
    "instance-templates delete": "",
    "resource-policies create workload-policy": "region! type=high-throughput accelerator-topology!",
    "resource-policies delete": "region!",
    "instance-groups managed create": "zone! template! size! workload-policy target-size-policy-mode=bulk|individual "
    "default-action-on-vm-failure=do-nothing|repair",
    "instance-groups managed delete": "zone!",
    "instance-groups managed list-instances": "zone! format!",
    "ssh": "zone! command! ssh-flag internal-ip",
    "disks create": "zone! size type",
    "disks delete": "zone!",
    "tpus tpu-vm create": "zone! accelerator-type! version! scopes spot data-disk service-account network",
    "tpus tpu-vm delete": "zone!",
    "tpus tpu-vm describe": "zone! format!",
    "tpus tpu-vm ssh": "zone! worker! command! ssh-flag internal-ip",
}
SLICES = ("instance-groups", "tpus")


def fail(message, status=1):
    print(f"ERROR: {message}", file=sys.stderr)
    sys.exit(status)


def parse(arguments):
    group, *words, name = (word for word in arguments if not word.startswith("-"))
    command = " ".join(words)
    flags = dict(word[2:].partition("=")[::2] for word in arguments if word.startswith("-"))
    if group != "compute" or command not in FLAGS:
        fail(f"Invalid choice: {command}", 2)
    known = dict(word.partition("=")[::2] for word in f"{FLAGS[command]} project! quiet!".split())
    for flag, value in flags.items():
        choices = known.get(flag, known.get(f"{flag}!"))
        if choices is None or (choices and value not in choices.split("|")):
            fail(f"unrecognized arguments: --{flag}={value}", 2)
    if missing := [flag for flag in known if flag.endswith("!") and flag[:-1] not in flags]:
        fail(f"must be specified: {missing}", 2)
    return command, name, flags


def take_fault(line):
    """faults.json lists [text, outcomes]: each call that has the text meets the next outcome, until none is left."""
    with (CLOUD / "faults.json").open("r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        faults = json.load(file)
        outcome = next((outcomes.pop(0) for text, outcomes in faults if text in line and outcomes), None)
        file.seek(0)
        file.truncate()
        json.dump(faults, file)
    return outcome


def existing(kind, name):
    path = CLOUD / "resources" / f"{kind}.{name}"
    if not path.exists():
        fail(f"The resource 'projects/p/{kind}/{name}' was not found")
    return path


def parts(flags):
    named = {"template": "instance-templates", "workload-policy": "resource-policies", "data-disk": "disks"}
    return [(kind, flags[flag].split("/")[-1].split(",")[0]) for flag, kind in named.items() if flag in flags]


def create(kind, name, flags):
    path = CLOUD / "resources" / f"{kind}.{name}"
    if path.exists():
        fail(f"The resource '{name}' already exists")
    for part in parts(flags):
        existing(*part)
    path.write_text(json.dumps(flags))
    if kind in SLICES:
        chips = int(flags.get("accelerator-type", "0").split("-")[-1])
        for index in range(int(flags.get("size", chips // 4 if chips > 8 else 1))):
            (CLOUD / "vms" / f"{name}-{index}").mkdir(parents=True)


def delete(kind, name):
    path = existing(kind, name)
    if any((kind, name) in parts(json.loads(other.read_text())) for other in path.parent.iterdir()):
        fail(f"The resource '{name}' is already being used")
    path.unlink()
    if kind in SLICES:
        shutil.rmtree(CLOUD / "vms")


def preempted(vm):
    return (vm / "preempted").exists()


def ssh(vm, command, fault):
    if not vm.exists() or preempted(vm):
        fail("[/usr/bin/ssh] exited with return code [255].", 255)
    if fault == "cut input":
        os.read(0, 100)
    if fault == "cut reply":
        command = f"({command}) >/dev/null; exit 255"
    os.chdir(vm)
    os.execvpe("bash", ["bash", "-c", command], {"HOME": str(vm), "PATH": os.environ["PATH"], "CLOUD": str(CLOUD)})


def main():
    with (CLOUD / "calls").open("a") as calls:
        calls.write(json.dumps(sys.argv[1:]) + "\n")
    command, name, flags = parse(sys.argv[1:])
    kind, fault = command.split()[0], take_fault(" ".join(sys.argv[1:]))
    if fault == "error":
        fail("The service is currently unavailable.")
    if command.endswith("ssh"):
        ssh(CLOUD / "vms" / (f"{name}-{flags['worker']}" if kind == "tpus" else name), flags["command"], fault)
    elif "create" in command:
        create(kind, name, flags)
    elif "delete" in command:
        delete(kind, name)
    else:
        if fault == "vanish":
            delete(kind, name)
        existing(kind, name)
        for vm in (CLOUD / "vms").iterdir():
            row = "STOPPED,NONE" if preempted(vm) else ",CREATING" if fault == "queued" else "RUNNING,NONE"
            formats = {
                "value(name)": vm.name,
                "value(state)": "PREEMPTED" if preempted(vm) else "READY",
                "csv[no-heading](instanceStatus,currentAction)": row,
            }
            print(formats[flags["format"]])
            if kind == "tpus":
                break


main()
