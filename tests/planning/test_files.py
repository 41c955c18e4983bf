"""The config file, the Slurm script and the command with which a plan is trained."""

import dataclasses
import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest

import meshformer as mf
from meshformer import planning
from meshformer.checkpoint.run_folder import json_line
from meshformer.config.mesh import MeshSpec
from meshformer.planning import slurm
from meshformer.program.schedule import learning_rate
from meshformer.runs.config_file import read_config
from tests.helpers import COMMAND, ENVIRONMENT, LM, metrics, overrides
from tests.planning.models import TINY_SET, Product, plan_of
from tests.processes import free_port

TINY = TINY_SET, f"--hparams={overrides(**LM, mesh_shape='all:2', layout='batch:all')}"
# A shell, YAML and Slurm each give some of these characters a meaning.
AWKWARD = "it's a: #run $HOME; {x}"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text("a line of text\n" * 200)


def run_script(path, srun, *arguments):
    """Runs a script with stand-ins for Slurm. Gives its status, and what scontrol was told."""
    stand_ins = Path("bin").absolute()
    stand_ins.mkdir(exist_ok=True)
    told = stand_ins / "told"
    told.write_text("")
    for name, body in {
        "srun": srun,
        "scontrol": f'echo "$@" > {shlex.quote(str(told))}',
        "meshformer": f'exec {shlex.join(COMMAND)} "$@"',
    }.items():
        (stand_ins / name).write_text(f"#!/bin/bash\n{body}\n")
        (stand_ins / name).chmod(0o755)
    subprocess.run(["bash", "-n", path], check=True)
    variables = {"PATH": f"{stand_ins}{os.pathsep}{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    done = subprocess.run(["bash", path, *arguments], env=ENVIRONMENT | variables, check=False)
    return done.returncode, told.read_text().strip()


def directives(script):
    return {x.removeprefix("#SBATCH ") for x in script.splitlines() if x.startswith("#SBATCH")}


def test_train_takes_the_config_of_a_set_as_it_is_from_any_folder(cli, tmp_path, monkeypatch):
    flags = "--train_data=text.txt", f"--output_dir={AWKWARD}", "--tokens=70", "--vocab=bytes"
    plan = json.loads(cli("plan", *TINY, *flags, "--write_config=plan.yaml", "--json").out)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    cli(*shlex.split(plan["command"])[1:])
    trainer = mf.load(tmp_path / AWKWARD)
    assert max(metrics(tmp_path / AWKWARD, "train")) == 3
    assert trainer.count_params() == plan["parameters"]
    assert (trainer.hparams.mesh_shape, trainer.hparams.layout) == ("all:2", "batch:all")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["model", "model/config.json"])
def test_train_takes_the_config_and_the_command_of_a_source_model(cli, source):
    from tests.interop.pretrained import write_model

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = {"model_type": "llama", "num_hidden_layers": 1, **sizes}
    write_model(Path("model"), config)
    flags = "plan", f"--warm_start_from={source}", "--devices=2", "--tokens=64", "--json"
    flags += "--hparams=batch_size=4,max_length=8", "--train_data=text.txt"
    for run, more in [("from_file", ["--write_config=plan.yaml"]), ("from_command", [])]:
        result = cli(*flags, f"--output_dir={run}", *more)
        plan = json.loads(result.out)
        cli(*shlex.split(plan["command"].replace("\\\n", ""))[1:])
        assert max(metrics(run, "train")) == 2 and "no weights" not in result.err
        hparams = mf.load(run).hparams
        assert mf.load(run).count_params() == plan["parameters"]
        assert (hparams.d_ff, hparams.mesh_shape) == (32, plan["mesh_shape"])
    assert read_config(Path("plan.yaml")).warm_start_from == str(Path("model").absolute())


def test_the_command_names_the_source_and_a_source_without_weights_is_pointed_out(cli):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 64, **sizes}
    Path("config.json").write_text(json.dumps(config))
    flags = "--warm_start_from=config.json", "--hardware=h100", "--write_config=plan.yaml"
    result = cli("plan", *flags, "--hparams=max_length=16,batch_size=2")
    assert "holds no weights" in result.err and "add --train_data and --output_dir" in result.out
    written = read_config(Path("plan.yaml"))
    assert (written.warm_start_from, written.vocab) == (os.getcwd(), None)
    assert written.hparams["activation_dtype"] == "bfloat16"


def test_the_config_keeps_the_planned_vocabulary_the_batch_and_the_users_code(cli):
    Path("mine").mkdir()
    Path("mine/nothing.py").touch()
    flags = "--hparams_set=meshformer_demo", "--hparams=decoder_replicate_factor=1", "--hardware=l4"
    cli("plan", *flags, "--vocab_size=1000", "--t2t_usr_dir=mine", "--write_config=plan.yaml")
    written = read_config(Path("plan.yaml"))
    assert (written.vocab, written.t2t_usr_dir) == ("bpe:1000", os.path.abspath("mine"))
    assert (written.hparams["batch_size"], written.hparams["max_length"]) == ("16", "128")


def test_a_run_that_is_shorter_than_its_sets_warm_up_still_reaches_the_peak_rate(cli):
    flags = "--hparams_set=meshformer_lm_tiny", "--hparams=decoder_layers=[drd]", "--hardware=l4"
    cli("plan", *flags, f"--tokens={100 * 16 * 128}", "--write_config=plan.yaml")
    written = read_config(Path("plan.yaml"))
    hparams = mf.get_hparams(written.hparams_set, written.hparams)
    hparams.train_steps = written.train_steps
    assert [learning_rate(hparams, step) for step in (0, 2, 90, 100)] == [0, 3e-3, 3e-3, 0]


def test_the_script_passes_every_flag_on_whole_and_requeues_only_a_run_that_saved(cli):
    data = f"{AWKWARD}\n*.txt"
    flags = f"--train_data={data}", "--train_data=text.txt", f"--output_dir={AWKWARD}"
    hosts = "--hardware=h100", "--devices_per_host=1"
    out = cli("plan", *TINY, *flags, *hosts, "--tokens=64", "--write_slurm=my job.sh").out
    assert out.endswith("sbatch 'my job.sh'\n")
    assert {"--job-name=it_s_a_run_HOME_x_", "--nodes=2", "--time=2:00:00"} < directives(
        Path("my job.sh").read_text()
    )
    saved = json_line({"step": 3, "loss": 1.5})
    outcomes = [(0, saved, ""), (1, "", ""), (143, "", ""), (143, saved, "requeue 7")]
    for status, printed, told in outcomes:
        srun = f"printf '%s\\0' \"$@\" > arguments; echo '{printed}'; exit {status}"
        assert run_script("my job.sh", srun, "--vocab=a b") == (status, told)
    arguments = Path("arguments").read_text().split("\0")[:-1]
    assert arguments[:2] == ["meshformer", "train"] and arguments[-1] == "--vocab=a b"
    paths = [f"{name}={os.path.abspath(x)}" for name, x in (x.split("=") for x in flags)]
    assert {*paths, TINY_SET, "--train_steps=2"} < set(arguments)


@pytest.mark.slow
def test_the_script_trains_with_a_task_on_each_node(cli):
    flags = "--train_data=text.txt", "--output_dir=run", "--tokens=64", "--vocab=bytes"
    hosts = "--hardware=cpu", "--devices_per_host=1"
    cli("plan", *TINY, *flags, *hosts, "--write_config=my plan.yaml", "--write_slurm=job.sh")
    assert {"--nodes=2", "--ntasks-per-node=1"} < directives(Path("job.sh").read_text())
    # Both tasks run on this machine, and so meet on loopback.
    srun = f"""
        export SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=2
        export SLURM_STEP_NODELIST=localhost MESHFORMER_PORT_BASE={free_port()}
        SLURM_PROCID=1 "$@" & other=$!
        SLURM_PROCID=0 "$@" && wait $other"""
    assert run_script("job.sh", srun) == (0, "")
    assert max(metrics("run", "train")) == 2


@pytest.mark.slow
def test_the_script_requeues_a_run_that_the_signal_has_stopped(cli):
    flags = "--train_data=text.txt", "--output_dir=run", "--tokens=1B", "--vocab=bytes"
    cli("plan", *TINY, *flags, "--hardware=cpu", "--write_slurm=job.sh")
    srun = """
        "$@" & task=$!
        while kill -0 $task && [ ! -s run/metrics.jsonl ]; do sleep 0.2; done
        kill -TERM $task; wait $task"""
    assert run_script("job.sh", srun) == (143, "requeue 7")
    assert mf.load("run").step > 0


def test_the_script_asks_for_the_plans_hosts_and_for_time_to_save():
    small = plan_of("all:2", "batch:all", model=Product)
    large = dataclasses.replace(small, mesh=MeshSpec.parse("all:1024", ""))
    month = planning.Duration(1, 1, 30 * 86400, 1024)
    asked = directives(slurm.script(large, month, "run", "true"))
    assert {"--nodes=128", "--ntasks-per-node=1", "--gpus-per-node=8", "--exclusive"} < asked
    assert {"--time=24:00:00", "--signal=TERM@120", "--requeue", "--open-mode=append"} < asked
    asked = directives(slurm.script(small, None, "run", "true"))
    assert {"--nodes=1", "--gpus-per-node=2"} < asked and "--exclusive" not in asked


@pytest.mark.parametrize("flag", ["--write_config", "--write_slurm"])
def test_a_file_that_exists_is_replaced_only_when_asked(cli, flag):
    Path("mine").write_text("my own work")
    flags = "plan", *TINY, "--train_data=text.txt", "--output_dir=run", f"{flag}=mine"
    assert "add --overwrite" in cli(*flags, status=2).err
    assert Path("mine").read_text() == "my own work"
    cli(*flags, "--overwrite")
    assert "Written by `meshformer plan`" in Path("mine").read_text()


def test_a_page_replaces_an_earlier_page_and_no_other_file(cli):
    assert "add --overwrite" in cli("plan", *TINY, "--html=text.txt", status=2).err
    assert Path("text.txt").read_text().startswith("a line of text")
    for hardware in ("a100", "l4"):
        cli("plan", *TINY, "--html=plan.html", f"--hardware={hardware}")
    assert "(l4)" in Path("plan.html").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--write_slurm=new", "needs --train_data and --output_dir"),
        ("--write_config=missing/new", "does not exist"),
        ("--write_config=new --html=./new", "--html writes new too"),
        ("--write_config=run.yaml --output_dir=.", "the run in --output_dir writes"),
        ("--write_config=new --problem=a --train_data=b", "both name the data"),
        ("--write_config=new --hparams=lora_alpha=3", "would not read it"),
        ("--write_config=new --memory_gb=0.000001", "does not fit in memory"),
        ("--write_slurm=new --problem=a --output_dir=b --hardware=v5e", "On a TPU pod"),
        (
            "--write_slurm=new --problem=a --output_dir=b --devices=12",
            "8 or 16 devices, or add --devices_per_host=6",
        ),
    ],
)
def test_a_run_that_could_not_start_is_not_written(cli, flags, message):
    assert message in cli("plan", *TINY, *flags.split(), status=2).err
    assert os.listdir() == ["text.txt"]
