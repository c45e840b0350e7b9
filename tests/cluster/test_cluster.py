"""`--ray`, on real local clusters."""

import os
import signal
import subprocess
import sys
import urllib.request
from contextlib import suppress

import psutil
import pytest
from PIL import Image

from acclimate.bundle.saved_state import read_state
from tests import rtsp
from tests.cluster.local_cluster import local_cluster
from tests.running import acclimate, announced_url, eventually, records, started, written
from tests.runtime.sources.test_sources import write_video

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Ray's clusters need Linux")


@pytest.fixture
def two_nodes():
    """The head has no CPU, so either node that works can be killed."""
    with local_cluster(head_cpus=0) as cluster:
        yield cluster, [cluster.add_node(num_cpus=1) for _ in range(2)]


def by_source(lines):
    return {
        s: [line for line in lines if line["source"] == s] for s in {x["source"] for x in lines}
    }


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def copies(frames, folder, count):
    folder.mkdir()
    for index in range(count):
        if index < len(frames):
            Image.fromarray(frames[index]).save(folder / f"{index}.png")
        else:
            os.link(folder / f"{index % len(frames)}.png", folder / f"{index}.png")


def test_lockstep_equals_a_plain_run_on_a_cluster_that_stays_on_loopback(bundle, frames, tmp_path):
    copies(frames, tmp_path / "many", 100)
    write_video(tmp_path / "clip.mov", frames)
    arguments = "run", bundle.path, "many", "clip.mov", "many/0.png", "many/1.png", "--lockstep"
    plain = records(acclimate(*arguments, cwd=tmp_path).stdout)
    others = set(psutil.Process().children(recursive=True))
    with (
        local_cluster(head_cpus=1) as cluster,
        started(*arguments, "--ray", cluster.address, "-o", "out.jsonl", cwd=tmp_path) as run,
    ):
        next(line for line in run.stderr if "serves with" in line)
        family = set(psutil.Process().children(recursive=True)) - others
        sockets, commands = [], ""
        for process in family:
            with suppress(psutil.NoSuchProcess):
                sockets += process.net_connections()
                commands += " ".join(process.cmdline())
        assert run.communicate(timeout=200)[1].count("Traceback") == 0
    assert by_source(written(tmp_path)) == by_source(plain)
    assert any(line["version"] for line in plain)
    hosts = {end.ip.removeprefix("::ffff:") for c in sockets for end in (c.laddr, c.raddr) if end}
    assert {"127.0.0.1"} <= hosts <= {"127.0.0.1", "::1"}
    assert "UsageStats" not in commands
    eventually(lambda: all(map(has_ended, family)))


def test_a_killed_nodes_sources_resume_on_the_other(two_nodes, bundle, frames, tmp_path):
    cluster, nodes = two_nodes
    for name in "ab":
        copies(frames, tmp_path / name, 1500)
    port = rtsp.free_port()
    sources = ["a", "b", f"c={rtsp.url(port, 'c')}", f"d={rtsp.url(port, 'c')}"]
    options = ["--ray", cluster.address, "--lockstep", "--state", "state", "--view", 0]

    def lines(source):
        return [line for line in by_source(written(tmp_path)).get(source, []) if line["label"]]

    with (
        (tmp_path / "out.jsonl").open("w") as output,  # where Ray would print its own news
        rtsp.rtsp_server(tmp_path, port, {"c": rtsp.pattern("64x48")}),
        started("run", bundle.path, *sources, *options, cwd=tmp_path, stdout=output) as run,
    ):
        view = announced_url(run)
        eventually(lambda: all(lines(s) for s in "cd") and lines("b") and lines("b")[-1]["version"])
        eventually(lambda: any(line["version"] for line in lines("a")))
        cluster.remove_node(nodes[0], allow_graceful=False)
        assert max(len(lines(source)) for source in "ab") < 1500
        eventually(lambda: len(lines("a")) == len(lines("b")) == 1500, pause=1)
        counts = {source: len(lines(source)) for source in "cd"}
        eventually(lambda: all(len(lines(source)) > counts[source] for source in "cd"), pause=0.5)
        up = [f'acclimate_camera_up{{camera="{name}"}} 1.0'.encode() for name in "cd"]
        eventually(
            lambda: set(up) <= set(urllib.request.urlopen(f"{view}metrics").read().split(b"\n"))
        )
        run.send_signal(signal.SIGTERM)
        log = run.communicate(timeout=60)[1]
    assert (run.returncode, log.count("Lost the worker")) == (0, 1)
    for source in "ab":
        assert [line["frame"] for line in lines(source)] == list(range(1500))
        versions = [line["version"] for line in lines(source)]
        assert versions == sorted(versions)  # it never went back to the source model
        saved = read_state(tmp_path / "state" / f"{source}.safetensors", bundle)
        assert saved.version >= versions[-1] > 0
    for source in "cd":
        numbers = [line["frame"] for line in lines(source)]
        assert numbers == sorted(set(numbers))


def test_a_sweep_on_two_nodes_of_one_machine_times_one_cell_at_a_time(
    two_nodes, bundle, frames, tmp_path, monkeypatch
):
    for index, frame in enumerate(frames[:20]):
        (folder := tmp_path / "data" / str(index % 10)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(frame).save(folder / f"{index}.png")
    options = "--data data --output report --method none --seeds 2 --frames 16"
    arguments = "bench", bundle.path, *options.split()
    on_ray = acclimate(*arguments, "--ray", two_nodes[0].address, cwd=tmp_path)
    assert (on_ray.returncode, "start 1 workers" in on_ray.stderr) == (0, True)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # as Ray sets it for a worker with one core
    assert "2 of 2 cells are done" in acclimate(*arguments, cwd=tmp_path).stderr


def test_without_ray_only_the_option_fails(bundle, stills):
    script = "import sys; sys.modules['ray'] = None; from acclimate.cli.main import main; main()"
    command = [sys.executable, "-c", script, "run", bundle.path, stills, "--method", "none"]
    assert subprocess.run(command, capture_output=True).returncode == 0
    refused = subprocess.run([*command, "--ray", "auto"], capture_output=True, text=True)
    assert refused.stderr == "error: --ray needs Ray: pip install '.[ray]'\n"
