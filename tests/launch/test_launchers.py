"""The launchers, run for real against the commands in stand_ins/, which say how to steer them."""

import os
import re
import signal

import pytest
import yaml

LAUNCHERS = ["local", "tpu_vm", "xpk", "slurm"]
TOKEN = "hf_not_a_real_token"
AWKWARD = [
    "--a=two  spaces ",
    "--b='single' \"double\" \\ back\\n",
    "--c=$(touch oops) `touch oops` $HOME $$ !! ; & | > oops",
    "--d=line\n\tbreak\r\n\n",
    "--e={} {question} {{0}} %s * ~ # é 答" + os.fsdecode(b"\xff"),
    *["", ":", "--", "--help", "-n"],
]


def queue_changes(stage):
    return re.findall(r"queued-resources ((?:create|delete) \S+)", stage.read("gcloud.log"))


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_flags_reach_catto_byte_for_byte(stage, launcher):
    assert stage.run(launcher, flags=AWKWARD) == 0
    if launcher == "xpk":
        assert stage.spawn("bash", stage.root / "container").wait(60) == 0
    assert stage.calls() == (["1-0"] if launcher == "xpk" else ["1-0", "1-1"])
    for call in stage.calls():
        arguments = stage.words(f"calls/{call}/arguments")
        if launcher == "local":
            assert arguments[:-3] == ["train", *AWKWARD]
        else:
            assert arguments == ["train", *AWKWARD, "--detect_cluster"]
    assert not [*stage.root.glob("tmp/*"), *stage.work.iterdir()]


@pytest.mark.parametrize("launcher", [*LAUNCHERS, "jobset"])
def test_dry_run_needs_no_tool_and_hides_the_token(stage, launcher):
    stage.environment |= {"HF_TOKEN": TOKEN, "PATH": str(stage.root / "bin")}
    assert stage.run(launcher, "--dry_run") == 0
    output = stage.read("output")
    assert "catto train --model=m" in output
    assert TOKEN not in output
    assert not [*stage.root.glob("tmp/*"), *stage.work.iterdir()]


@pytest.mark.parametrize("launcher", [*LAUNCHERS, "jobset"])
def test_help_lists_every_option(stage, launcher):
    assert stage.run(launcher, "--help") == 0
    own = re.search(r'parse_options "(.*?)"', stage.read(f"the project/launch/{launcher}.sh"))[1]
    listed = re.findall(r"^  --(\w+)", stage.read("output"), re.MULTILINE)
    assert sorted(listed) == sorted([*own.split(), "dry_run", "max_restarts", "grace_seconds"])


@pytest.mark.parametrize(
    ("launcher", "option", "message"),
    [
        ("local", "--model=m", "Unknown option --model"),
        ("local", "--num_processes=0", "whole number, 1 or more"),
        ("local", "--max_restarts=08", "whole number, 0 or more"),
        ("local", "--device=tpu", "cpu or gpu"),
        ("local", "--dry_run=false", "takes no value"),
        ("slurm", "--nodes", "Write --nodes=value"),
        ("tpu_vm", "--name=--all", "small letter"),
        ("tpu_vm", "--copy=../plan", "inside the current folder"),
        ("xpk", "--copy=absent", "must exist"),
    ],
)
def test_bad_option_is_refused(stage, launcher, option, message):
    assert stage.run(launcher, option) == 1
    assert message in stage.read("output")
    assert not stage.calls() and not stage.read("gcloud.log")


def test_missing_option_or_flags_are_refused(stage):
    assert stage.run("local", flags=[]) == 1
    assert "Give the flags of catto train" in stage.read("output")
    assert stage.spawn(stage.root / "the project/launch/xpk.sh", "--", "--model=m").wait(60) == 1
    assert "--name is required" in stage.read("output")


@pytest.mark.parametrize("launcher", ["local", "tpu_vm", "slurm"])
@pytest.mark.parametrize(
    ("plan", "code"),
    [
        pytest.param("143 143\n134 kill\n0 0", 0, id="restarts until done"),
        pytest.param("75 75\n75 0\n75 75", 75, id="gives up"),
        pytest.param("75 1", 1, id="a mistake outranks a lost peer"),
    ],
)
def test_restarts(stage, launcher, plan, code):
    stage.write(plan=plan, states="ACTIVE")
    assert stage.run(launcher, "--max_restarts=2") == code
    assert len(stage.calls()) == len(plan.split())
    assert not queue_changes(stage)


@pytest.mark.parametrize("launcher", ["local", "tpu_vm"])
@pytest.mark.parametrize("how", ["SIGTERM", "Ctrl-C"])
def test_a_signal_waits_for_the_save_and_does_not_restart(stage, launcher, how):
    stage.write(plan="wait wait")
    process = stage.start(launcher)
    stage.wait_for("1-0", "1-1")
    if how == "SIGTERM":
        process.terminate()
    else:
        os.killpg(process.pid, signal.SIGINT)
    assert process.wait(60) == 143
    assert stage.calls("saved") == stage.calls() == ["1-0", "1-1"]
    assert not stage.alive()


def test_local_gives_each_process_its_place_and_gpu(stage):
    assert stage.run("local", "--num_processes=3", "--device=gpu", "--port=4321") == 0
    for i in range(3):
        assert stage.words(f"calls/1-{i}/arguments")[-3:] == [
            "--coordinator_address=127.0.0.1:4321",
            "--num_processes=3",
            f"--process_id={i}",
        ]
        assert f"JAX_LOCAL_DEVICE_IDS={i}" in stage.words(f"calls/1-{i}/environment")


def test_local_kills_a_process_that_hangs_after_its_peer_died(stage):
    stage.write(plan="kill deaf\n0 0")
    assert stage.run("local", "--grace_seconds=1") == 0
    assert len(stage.calls()) == 4 and not stage.alive()


def test_local_leaves_no_orphan_when_it_is_killed(stage):
    if not (stage.root / "bin/setpriv").exists():
        pytest.skip("setpriv is absent")
    stage.write(plan="wait wait")
    process = stage.start("local")
    stage.wait_for("1-0", "1-1")
    process.kill()
    stage.wait_until(lambda: not stage.alive())
    assert stage.calls("saved") == ["1-0", "1-1"]


def test_tpu_vm_replaces_a_pre_empted_slice_and_no_other(stage):
    (stage.work / "my pairs.jsonl").write_text("pairs")
    stage.write(plan="143 143\n0 0", preempt="")
    options = ["--spot", "--copy=my pairs.jsonl", "--extra=--network=n", "--max_restarts=1"]
    assert stage.run("tpu_vm", *options) == 0
    assert queue_changes(stage) == ["create pod", "delete pod", "create pod"]
    assert "--spot --network=n" in stage.read("gcloud.log")
    assert "--force" not in stage.read("gcloud.log")
    assert "-c constraints.txt -e .[gcs] jax[tpu]" in stage.read("uv.log")
    assert stage.read("calls/2-1/folder") == f"{stage.root}/hosts/1/catto\n"
    assert stage.read("hosts/1/catto/my pairs.jsonl") == "pairs"
    assert "log of 2-1" in stage.read("output")


def test_tpu_vm_gives_up_on_a_request_that_keeps_failing(stage):
    stage.write(after_create="FAILED")
    assert stage.run("tpu_vm", "--max_restarts=1") == 75
    assert queue_changes(stage) == ["create pod", "delete pod", "create pod"]


@pytest.mark.parametrize(
    ("fault", "message"), [("offline", "cannot list"), ("broken_install", "five times: install")]
)
def test_tpu_vm_keeps_the_slice_when_something_else_fails(stage, fault, message):
    stage.write(states="ACTIVE", **{fault: ""})
    assert stage.run("tpu_vm") == 1
    assert message in stage.read("output")
    assert not queue_changes(stage) and not stage.calls()


def test_tpu_vm_rejoins_the_same_run_after_ssh_drops(stage):
    stage.write(plan="hold hold", drop="")
    process = stage.start("tpu_vm", "--max_restarts=0")
    stage.wait_until(lambda: stage.read("gcloud.log").count(" follow ") == 2)
    assert stage.alive() == ["1-0", "1-1"]
    stage.write(release="")
    assert process.wait(60) == 0
    assert stage.calls() == ["1-0", "1-1"]


def test_tpu_vm_has_a_run_left_behind_save_before_it_starts_another(stage):
    stage.write(plan="wait wait\n0 0")
    process = stage.start("tpu_vm")
    stage.wait_for("1-0", "1-1")
    os.killpg(process.pid, signal.SIGKILL)
    assert stage.run("tpu_vm") == 0
    assert stage.calls("saved") == ["1-0", "1-1"]
    assert len(stage.calls()) == 4 and not stage.alive()


def test_tpu_vm_sends_the_token_without_writing_it_down(stage):
    stage.environment["HF_TOKEN"] = TOKEN
    assert stage.run("tpu_vm") == 0
    assert f"HF_TOKEN={TOKEN}" in stage.words("calls/1-1/environment")
    files = [stage.root / "output", stage.root / "gcloud.log", *stage.root.glob("hosts/**/*")]
    assert not [path for path in files if path.is_file() and TOKEN.encode() in path.read_bytes()]


def test_tpu_vm_says_when_the_token_does_not_arrive(stage):
    stage.environment["HF_TOKEN"] = TOKEN
    stage.write(strict_sshd="")
    assert stage.run("tpu_vm") == 0
    assert "did not let HF_TOKEN through" in stage.read("output")


def test_xpk_asks_for_restarts_and_lets_sigterm_reach_catto(stage):
    stage.environment["HF_TOKEN"] = TOKEN
    stage.write(plan="wait")
    assert stage.run("xpk", "--num_slices=4", "--max_restarts=3") == 0
    *options, command = stage.words("xpk.arguments")
    assert {"--num-slices=4", "--max-restarts=3", "--restart-on-exit-codes=75"} <= set(options)
    assert TOKEN not in stage.read("xpk.arguments")
    # The command is pasted into YAML, where Kubernetes expands $(NAME).
    assert re.fullmatch(r"[\w ./+=-]+", command)

    container = stage.spawn("bash", stage.root / "container")
    stage.wait_for("1-0")
    container.terminate()
    assert container.wait(60) == 143
    assert stage.calls("saved") == ["1-0"]


def test_a_jobset_has_a_pod_for_each_host_and_no_token(stage):
    stage.environment["HF_TOKEN"] = TOKEN
    stage.write(plan="wait")
    options = ["--num_slices=3", "--max_restarts=2", "--secret=hub", "--bucket=123"]
    flags = ["--model=m", "--question_template=$(a): 'b'\n"]
    assert stage.run("jobset", *options, "--extra=--namespace=n", flags=flags) == 0
    assert stage.words("kubectl.arguments") == ["create", "--namespace=n", "-f", "-"]
    assert TOKEN not in stage.read("manifest")
    spec = yaml.safe_load(stage.read("manifest"))["spec"]
    (slices,) = spec["replicatedJobs"]
    job = slices["template"]["spec"]
    assert (slices["replicas"], job["parallelism"], job["completions"]) == (3, 4, 4)
    assert spec["failurePolicy"]["maxRestarts"] == 2
    pod = job["template"]["spec"]
    assert job["template"]["metadata"]["annotations"] == {"gke-gcsfuse/volumes": "true"}
    assert pod["volumes"][0]["csi"]["volumeAttributes"]["bucketName"] == "123"
    (container,) = pod["containers"]
    assert container["envFrom"] == [{"secretRef": {"name": "hub"}}]

    shell, script, word = container["command"]
    process = stage.spawn(shell, stage.root / "the project" / script, word)
    stage.wait_for("1-0")
    process.terminate()
    assert process.wait(60) == 143 and stage.calls("saved") == ["1-0"]
    assert stage.words("calls/1-0/arguments") == ["train", *flags, "--detect_cluster"]


@pytest.mark.parametrize("option", ["--name=a'b", "--topology=4", "--chips_per_host=3"])
def test_a_jobset_that_cannot_be_is_not_submitted(stage, option):
    assert stage.run("jobset", option) == 1 and option.partition("=")[0] in stage.read("output")
    assert not stage.read("manifest")


@pytest.mark.parametrize("cancelled", [False, True])
def test_slurm_saves_on_sigterm_and_requeues_unless_cancelled(stage, cancelled):
    stage.write(plan="wait wait\n0 0")
    process = stage.start("slurm", "--grace_seconds=90")
    stage.wait_for("1-0", "1-1")
    stage.wait_until(lambda: stage.read("tasks.pid") and stage.read("batch.pid"))
    for pid in (stage.read("batch.pid") * cancelled + stage.read("tasks.pid")).split():
        os.kill(int(pid), signal.SIGTERM)
    assert process.wait(60) == (143 if cancelled else 0)
    assert stage.calls("saved") == ["1-0", "1-1"]
    assert len(stage.calls()) == (2 if cancelled else 4)
    asked = {"--requeue", "--signal=TERM@90", "--ntasks-per-node=2", "--gpus-per-node=2"}
    assert asked <= set(stage.words("sbatch.arguments"))


@pytest.mark.parametrize("asked", [[], ["--cpus-per-task=8"]])
def test_slurms_tasks_get_the_cores_that_the_job_asked_for(stage, asked):
    stage.write(plan="0 0")
    assert stage.run("slurm", *(f"--extra={flag}" for flag in asked)) == 0
    assert [word for word in stage.words("srun.arguments") if "cpus" in word[:6]] == asked
