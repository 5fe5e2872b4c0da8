"""tpu_scripts against a stand-in for gcloud. The workers' half really runs, with stubs for uv, sudo and jaxrlhf."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the workers' half needs Linux")

ROOT = Path(__file__).parents[1]
SCRIPTS = ROOT / "tpu_scripts"
TOKENS = {"HF_TOKEN": "hf_s3cret '$x", "WANDB_API_KEY": "wandb_s3cret"}

STUBS = {
    "gcloud": f'exec "{sys.executable}" -IS "{ROOT}/tests/fake_gcloud/gcloud.py" "$@"',
    "curl": "exit 1",
    "sudo": 'echo "$*" >>"$CLOUD/sudo"; [[ $1 != blkid ]]',
    "uv": """
        if [[ $1 == venv ]]; then mkdir venv venv/bin && echo "$3" >venv/version; exit; fi
        [[ -f pyproject.toml && -f constraints.txt && -f jaxrlhf/cli.py && ! -e $CLOUD/broken ]] || exit 1
        ln -sf "$CLOUD/bin/train" ../venv/bin/jaxrlhf""",
    # Launch N does what line N of `runs` says.
    "train": """
        worker=${HOME##*-}
        echo >>"$CLOUD/launches-$worker"
        printf '%s\\0' "$HF_TOKEN" "$WANDB_API_KEY" "$(cat data/prompts.jsonl)" "$@" >"$CLOUD/seen-$worker"
        train() { trap 'exit 75' TERM; echo "step 1"; for _ in {1..200}; do sleep 0.1; done; }
        eval "$(sed -n "$(wc -l <"$CLOUD/launches-$worker")p" "$CLOUD/runs")"
        """,
}


class Cloud:
    def __init__(self, folder):
        self.folder = folder
        for name in ("bin", "resources", "my configs/data"):
            (folder / name).mkdir(parents=True)
        for name, text in STUBS.items():
            (folder / "bin" / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
            (folder / "bin" / name).chmod(0o755)
        self.config = folder / "my configs/a run.yaml"
        self.config.write_text("output_dir: gs://bucket/run\n")
        (folder / "my configs/data/prompts.jsonl").write_text("prompts")
        (folder / "calls").touch()
        self.env = {"PATH": f"{folder}/bin:{os.environ['PATH']}", "HOME": str(folder), "CLOUD": str(folder), **TOKENS}
        self.env |= {"PROJECT": "my-project", "ZONE": "us-east5-b", "TPU": "v5e-8", "POLL_SECONDS": "0.01"}
        self.plan("exit 0")

    def plan(self, *runs, faults=()):
        (self.folder / "runs").write_text("\n".join(runs) + "\n")
        (self.folder / "faults.json").write_text(json.dumps(faults))

    def run(self, script, *arguments, status=0, **settings):
        command = [SCRIPTS / f"{script}.sh", *arguments]
        done = subprocess.run(command, env=self.env | settings, capture_output=True, text=True, timeout=60)
        output = done.stdout + done.stderr
        assert done.returncode == status, output
        assert "s3cret" not in output + (self.folder / "calls").read_text()
        return output

    def launch(self, *overrides):
        self.run("create")
        self.run("install")
        self.run("launch", self.config, *overrides)

    def calls(self, text=""):
        lines = (" ".join(json.loads(line)) for line in (self.folder / "calls").read_text().splitlines())
        return [line for line in lines if text in line]

    def resources(self):
        return {path.name.split(".")[0]: json.loads(path.read_text()) for path in self.folder.glob("resources/*")}

    def launches(self):
        return [len(path.read_text()) for path in sorted(self.folder.glob("launches-*"))]


@pytest.fixture
def cloud(tmp_path):
    return Cloud(tmp_path)


def test_shellcheck():
    program = shutil.which("shellcheck", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    if not program:
        pytest.skip("needs shellcheck")
    files = [*SCRIPTS.glob("*.sh"), SCRIPTS / "lib/worker.sh"]
    done = subprocess.run([program, "-x", "--check-sourced", *files], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_a_v6e_slice_from_creation_to_deletion(cloud):
    cloud.env |= {"TPU": "v6e-16", "SPOT": "1", "DISK_GB": "300", "CREATE_FLAGS": "--network=n --service-account=a"}
    cloud.plan("train", faults=[["instanceStatus", [None, "queued", "queued"]]])
    overrides = ["a=two words", 'b="it\'s"', "c=$(touch ~/ran) `touch ~/ran`", "d=[1, *]\n\\ é  ;&", "e=~"]
    cloud.launch(*overrides)
    made = cloud.resources()
    template = {"machine-type": "ct6e-standard-4t", "boot-disk-size": "300GB", "provisioning-model": "SPOT"}
    assert made["instance-templates"].items() >= (template | {"network": "n"}).items()
    assert made["resource-policies"].items() >= {"accelerator-topology": "4x4", "region": "us-east5"}.items()
    assert made["instance-groups"].items() >= {"size": "4", "target-size-policy-mode": "bulk"}.items()
    assert len(cloud.calls("instanceStatus")) == 4

    assert "in progress" in cloud.run("launch", cloud.config, status=4)
    cloud.run("stop")
    logs = cloud.run("logs")
    for worker in range(4):
        assert f"[{worker}] step 1\n" in logs and f"[{worker}] --- exit status 75\n" in logs
        seen = (cloud.folder / f"seen-{worker}").read_text().split("\0")[:-1]
        assert seen == [*TOKENS.values(), "prompts", "train", "a run.yaml", *overrides]
    files = [path for path in cloud.folder.glob("vms/**/*") if path.is_file()]
    assert [path for path in files if path.name == "ran" or b"s3cret" in path.read_bytes()] == []

    cloud.run("delete")
    assert cloud.resources() == {}


def test_an_older_environment_is_replaced(cloud):
    cloud.run("create")
    cloud.run("install")
    (version,) = cloud.folder.glob("vms/*/jaxrlhf-work/venv/version")
    version.write_text("3.11")
    shutil.copy(cloud.folder / "bin/train", version.parent / "bin/python")
    cloud.run("install")
    assert version.read_text() == (ROOT / ".python-version").read_text()
    assert not (version.parent / "bin/python").exists()


def test_a_v5e_gets_a_data_disk_above_100_gb(cloud):
    cloud.run("create", DISK_GB="250", SPOT="1")
    made = cloud.resources()
    assert made["disks"]["size"] == "250GB"
    assert made["tpus"].items() >= {"accelerator-type": "v5litepod-8", "spot": ""}.items()
    assert re.search(r"mkfs.*\nmount .*/jaxrlhf-work\n", (cloud.folder / "sudo").read_text())
    cloud.run("delete")
    assert cloud.resources() == {}


def test_a_single_v6e_host_needs_no_policy(cloud):
    cloud.run("create", TPU="v6e-8")
    made = cloud.resources()
    assert made.keys() == {"instance-templates", "instance-groups"}
    assert made["instance-templates"]["machine-type"] == "ct6e-standard-8t"
    assert "provisioning-model" not in made["instance-templates"]


def test_ctrl_c_ends_the_logs_and_not_the_run(cloud):
    cloud.plan("train")
    cloud.launch()
    command = ["env", "--default-signal=INT", SCRIPTS / "logs.sh"]  # A test run in the background ignores Ctrl-C.
    with subprocess.Popen(command, env=cloud.env, stdout=subprocess.PIPE, text=True, start_new_session=True) as logs:
        assert "[0] step 1\n" in logs.stdout
        os.killpg(logs.pid, signal.SIGINT)
        logs.communicate(timeout=5)
    cloud.run("install", status=4)
    cloud.run("stop")


@pytest.mark.parametrize(
    ("tpu", "first", "faults"),
    [
        ("v5e-8", "exit 75", []),
        ("v5e-8", "touch ~/preempted; exit 1", []),
        ("v5e-8", "kill -KILL $PPID", []),  # What a reboot leaves: no process and no status.
        ("v5e-8", "exit 1", [["describe", [None, None, None, None, "vanish"]]]),  # Google reports it late.
        ("v6e-16", "[[ $worker == 2 ]] && touch ~/preempted; exit 1", []),
    ],
)
def test_an_interrupted_run_resumes_on_a_new_slice(cloud, tpu, first, faults):
    cloud.plan(first, "exit 0", faults=faults)
    cloud.run("supervise", cloud.config, TPU=tpu)
    assert set(cloud.launches()) == {2} and len(cloud.calls(f"create jaxrlhf-{tpu} ")) == 2
    assert cloud.resources() == {}


@pytest.mark.parametrize(("status", "keep"), [(1, "0"), (2, "1")])
def test_a_failure_is_not_retried(cloud, status, keep):
    cloud.plan(f"echo the reason; exit {status}")
    assert "[0] the reason" in cloud.run("supervise", cloud.config, status=status, KEEP=keep)
    assert cloud.launches() == [1] and bool(cloud.resources()) == (keep == "1")


def test_a_failed_installation_is_not_retried(cloud):
    (cloud.folder / "broken").touch()
    cloud.run("supervise", cloud.config, status=1)
    assert len(cloud.calls("worker.sh install")) == 1
    assert cloud.launches() == [] and cloud.resources() == {}


def test_a_refused_first_creation_is_not_retried_and_leaves_nothing(cloud):
    cloud.plan(faults=[["managed create", ["error"]]])
    cloud.run("supervise", cloud.config, status=1, TPU="v6e-32")
    assert len(cloud.calls("managed create")) == 1 and cloud.resources() == {}


def test_attempts_are_bounded_and_a_lack_of_capacity_costs_one(cloud):
    cloud.plan(*["touch ~/preempted; exit 75"] * 3, faults=[["tpu-vm create", [None, "error"]]])
    cloud.run("supervise", cloud.config, status=75, ATTEMPTS="3")
    assert cloud.launches() == [2] and cloud.resources() == {}


def test_passing_errors_are_no_preemption(cloud):
    faults = [
        ["worker.sh install", ["cut input"]],
        ["worker.sh start", ["cut input", "cut reply"]],
        ["worker.sh status", ["error"] * 2],
        ["describe", [None, None, *["error"] * 7]],
    ]
    cloud.plan("exit 0", faults=faults)
    cloud.run("supervise", cloud.config)
    assert cloud.launches() == [1] and len(cloud.calls("tpu-vm create")) == 1
    assert not any(outcomes for _, outcomes in json.loads((cloud.folder / "faults.json").read_text()))


def test_a_silent_slice_is_left_alone_and_taken_over_later(cloud):
    run = "for _ in {1..400}; do [[ -e $CLOUD/end ]] && exit 0; sleep 0.05; done"
    cloud.plan(run, faults=[["worker.sh status", ["error"] * 1000]])
    assert "left as it is" in cloud.run("supervise", cloud.config, status=1, WAIT_SECONDS="1", POLL_SECONDS="0.1")
    cloud.plan(run)
    with subprocess.Popen([SCRIPTS / "supervise.sh", cloud.config], env=cloud.env, stderr=subprocess.PIPE) as second:
        assert b"watching the run that is already in progress\n" in second.stderr
        (cloud.folder / "end").touch()
        second.communicate(timeout=30)
    assert second.returncode == 0 and cloud.launches() == [1] and cloud.resources() == {}


@pytest.mark.parametrize(("tpu", "hosts"), [("v5e-8", 1), ("v6e-32", 8)])
def test_a_dry_run_prints_and_calls_nothing(cloud, tpu, hosts):
    output = cloud.run("supervise", cloud.config, "--dry-run", TPU=tpu, SHELLOPTS="xtrace")
    assert f"create jaxrlhf-{tpu} " in output and output.count("worker.sh\\ start") == hosts
    for script in ("create", "install", "logs", "stop", "delete"):
        assert "gcloud compute " in cloud.run(script, "--dry-run", TPU=tpu)
    assert cloud.calls() == []


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        (["create"], {"PROJECT": ""}, "PROJECT must be"),
        (["create"], {"TPU": "v6e-12"}, "TPU must be"),
        (["create"], {"TPU": "v5e-16", "DISK_GB": "200"}, "no writable disk"),
        (["delete"], {"DRY_RUN": "yes"}, "DRY_RUN must be"),
        (["delete", "--dryrun"], {}, "Usage: delete.sh"),
        (["delete", "other-slice"], {}, "Usage: delete.sh"),
        (["launch", "missing.yaml"], {}, "no such config"),
        (["supervise", ROOT / "configs/sentiment.yaml"], {}, "output_dir=gs://"),
    ],
)
def test_bad_input_is_refused_before_any_call(cloud, arguments, settings, message):
    assert message in cloud.run(*arguments, status=2, **settings)
    assert cloud.calls() == []


def test_the_manuals_dry_run(cloud):
    lines = (ROOT / "docs/tpu-scripts.md").read_text().split("```bash\n")[1].splitlines()[:2]
    output = subprocess.check_output(
        ["bash", "-ec", "\n".join(lines)], cwd=ROOT, env=cloud.env, text=True, stderr=subprocess.STDOUT
    )
    assert "create jaxrlhf-v6e-32 " in output and cloud.calls() == []
