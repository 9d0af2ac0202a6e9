"""Real trainings, with torch, from the file to the model that a job then uses."""

import csv
import json
import re
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from safetensors import safe_open
from safetensors.numpy import load_file
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c

from shoal.client import ShoalError
from shoal.vision.hardware import may_have_gpu
from tests.support.processes import wait_for
from tests.support.trainings import CLASSES, SIDE, write_config, write_shapes


def edge(node, **clients):
    return {"node": node, "clients": {k: {"data": str(client)} for k, client in clients.items()}}


def read_events(path):
    content, scalars = path.read_bytes(), {}
    while content:
        (size,) = struct.unpack("<Q", content[:8])
        record, check, content = content[12:][:size], content[12 + size :][:4], content[16 + size :]
        assert struct.unpack("<I", check)[0] == masked_crc32c(record)
        for value in (event := Event.FromString(record)).summary.value:
            scalars[value.tag, event.step] = value.simple_value
    return scalars


def test_a_model_is_trained_shown_exported_and_used(cluster, tmp_path):
    cluster.up(1, workers=1)
    write_shapes(tmp_path / "all", 90, 30, classes=("=bar", "Dot", "pôle"))
    shares = cluster.json(
        "fed", "split", "all", "sites", "--clients", "3", "--alpha", "5", cwd=tmp_path
    )
    assert sum(share["images"]["train"] for share in shares) == 90
    (tmp_path / "sites/client-1/train/Dot/broken.png").write_bytes(b"\x89PNG")
    edges = {
        "x": edge("N1", a="sites/client-1"),
        "y": edge("n1", b="sites/client-2", c="sites/client-3"),
    }
    every = {
        "cloud": {"train": 3, "validation": 1, "test": 2},
        "edge": {"test": 4},
        "best": "accuracy * F1",
    }
    terms = {"rounds": 5, "edge_rounds": 2, "personal_mix": 0.5, "checkpoint_every": 2}
    file = write_config(
        tmp_path / "my shapes.toml",
        edges=edges,
        evaluation=every,
        data={"validation": 0.2},
        **terms,
    )
    job = cluster.json("fed", "train", file, "--wait")
    assert [job[each] for each in ("name", "kind", "state", "done")] == [
        "my-shapes",
        "training",
        "done",
        5,
    ]

    shown = cluster.json("fed", "show", "my-shapes")
    assert shown["classes"] == ["=bar", "Dot", "pôle"] and shown["model_split"] == "validation"
    assert all(each["clients"] == ["x/a", "y/b", "y/c"] for each in shown["rounds"])
    found = {
        (each["weights"], each["split"]): [] for r in shown["rounds"] for each in r["evaluations"]
    }
    for item in (
        each for r in shown["rounds"] for each in r["evaluations"] if each["edge"] in (None, "x")
    ):
        found[item["weights"], item["split"]].append(item["round"])
    assert (found["cloud", "train"], found["cloud", "test"]) == ([3, 5], [2, 4, 5])
    assert (found["edge", "test"], found["personal", "validation"]) == ([2, 4], [1, 2, 3, 4, 5])
    last = [each for each in shown["rounds"][-1]["evaluations"] if each["weights"] == "cloud"]
    assert (
        sum(each["skipped"] for each in last) == 1 and sum(each["images"] for each in last) == 120
    )
    assert last[-1]["accuracy"] > 0.9
    assert "x/a, y/b, y/c" in cluster.shoal("fed", "show", "my-shapes").stdout
    assert cluster.client.store.ls()[0].version == 3

    (out := tmp_path / "out").mkdir()
    (out / "labels.txt").write_text("mine")
    assert (
        "labels.txt is in the way"
        in cluster.shoal("fed", "export", "my-shapes", out, code=1).stderr
    )
    assert [path.read_text() for path in out.iterdir()] == ["mine"]
    cluster.client.fed.export("my-shapes", out, overwrite=True)
    assert cluster.client.fed.export("my-shapes", out).folder == out
    assert json.loads((out / "history.json").read_text())["rounds"] == shown["rounds"]
    with (out / "best.csv").open(encoding="utf-8") as rows:
        assert [each["class"] for each in csv.DictReader(rows)][:4] == ["", "'=bar", "Dot", "pôle"]
    (events,) = (out / "tensorboard").iterdir()
    assert read_events(events)["cloud/test/accuracy", 5] == pytest.approx(last[-1]["accuracy"])
    counters = [
        each for name, each in load_file(out / "best.safetensors").items() if "tracked" in name
    ]
    assert counters and all(counter.dtype == np.int64 for counter in counters)
    assert (out / "personal/y/best-test.safetensors").exists()
    (best,) = (one for one in shown["best"] if (one["weights"], one["edge"]) == ("edge", "x"))
    with safe_open(out / "edges/x/best-test.safetensors", "numpy") as weights:
        assert weights.metadata()["round"] == str(best["round"])

    used = cluster.json("job", "submit", "my-shapes", tmp_path / "all/test", "--wait")
    rows = [*cluster.client.jobs.rows(used["id"])]
    assert np.mean([f"/{row.label}/" in row.path for row in rows]) > 0.8
    assert (
        "has rounds, not rows"
        in cluster.shoal("job", "results", "my-shapes", "-o", out / "r.csv", code=1).stderr
    )
    assert "has rows, not rounds" in cluster.shoal("fed", "show", used["id"], code=1).stderr
    wait_for(lambda: not [*cluster.data("n1").staging.glob("cl*")])


@pytest.mark.slow
def test_faults_in_the_data_name_the_client_before_round_1(cluster, tmp_path):
    def error(**clients):
        job = fed.train(
            write_config(tmp_path / "f.toml", edges={"x": edge("n1", a=good, b=good, **clients)})
        )
        ended = cluster.client.jobs.wait(job)
        assert ended.state == "failed" and not ended.done
        return ended.error

    cluster.up(1, workers=1)
    fed, good = cluster.client.fed, write_shapes(tmp_path / "good")
    odd = write_shapes(tmp_path / "odd", classes=("bar", "DOT", "ring"))
    assert "client x/c differ from those of x/a: it has 'ring', and lacks 'pole'" in error(c=odd)
    assert error(c=tmp_path / "none") == f"client x/c on n1: there is no folder {tmp_path}/none"
    write_shapes(tmp_path / "none")
    assert cluster.client.jobs.wait(cluster.client.jobs.retry("f")).state == "done"
    with pytest.raises(ShoalError, match="client x/a is on n9, which is not in the cluster"):
        fed.train(write_config(tmp_path / "f.toml", edges={"x": edge("n9", a=good)}))
    with pytest.raises(ShoalError, match="Did you mean timm:resnet18"):
        fed.train(
            write_config(
                tmp_path / "f.toml", edges={"x": edge("n1", a=good)}, model={"name": "timm:resnet1"}
            )
        )


@pytest.mark.slow
def test_a_run_repeats_exactly_though_its_processes_its_leader_and_the_cluster_die(
    cluster, tmp_path
):
    def after_a_round(action):
        done = jobs.show("hurt").done
        wait_for(lambda: jobs.show("hurt").done > done)
        action()

    def kill_children(kind):
        for child in cluster.process("site").children():
            if child.cmdline()[-1].startswith(kind):
                child.kill()
                killed.append(kind)

    cluster.up(3, workers=0)
    cluster.client.start_node("site", guest=True, workers=2)
    fed, jobs, killed = cluster.client.fed, cluster.client.jobs, []
    edges = {name: {"node": "site", "clients": {"a": {}, "b": {}, "c": {}}} for name in "xy"}
    data = {"path": str(write_shapes(tmp_path / "all", 600)), "alpha": 1}
    terms = {"rounds": 14, "edge_rounds": 2, "fraction": 0.7, "algorithm": "fedprox"}
    data["augment"], edges["y"]["algorithm"] = True, "personal"
    file = write_config(tmp_path / "f.toml", edges=edges, data=data, **terms)
    assert jobs.wait(fed.train(file, name="calm")).state == "done"

    fed.train(file, name="hurt")
    after_a_round(lambda: kill_children("trainer"))
    assert "accuracy" in cluster.shoal("top", "--once").stdout
    after_a_round(lambda: kill_children("aggregator"))
    after_a_round(lambda: cluster.kill(cluster.leader))
    after_a_round(
        lambda: cluster.kill(*(n for n in ("n1", "n2", "n3", "site") if cluster.data(n).is_held()))
    )
    cluster.up()
    assert jobs.wait("hurt").state == "done" and {*killed} == {"trainer", "aggregator"}
    calm, hurt = (cluster.client.store.ls(f"fed/{item}/*")[0] for item in ("calm", "hurt"))
    assert (calm.sha256, calm.version) == (hurt.sha256, hurt.version)
    assert not [*cluster.data("site").path.glob("blobs/*/*")]


@pytest.mark.slow
def test_a_segmenter_is_trained_and_then_makes_masks(cluster, tmp_path):
    cluster.up(1, workers=1)
    data = write_shapes(tmp_path / "all", 40, 6, with_masks=True)
    terms = {"model": {"task": "segment", "input_size": SIDE}, "evaluation": {"best": "iou"}}
    file = write_config(tmp_path / "seg.toml", edges={"x": edge("n1", a=data)}, rounds=8, **terms)
    assert cluster.client.jobs.wait(cluster.client.fed.train(file)).state == "done"
    (best,) = cluster.client.fed.show("seg").best
    assert best.dice >= best.iou > 0.9 and best.f1 is None
    with Image.open(data / "test/images/0.png") as small:
        small.resize((2 * SIDE, 3 * SIDE), Image.Resampling.NEAREST).save(tmp_path / "big.png")
    cluster.client.predict("seg", tmp_path / "big.png", tmp_path / "made")
    with (
        Image.open(next((tmp_path / "made").iterdir())) as made,
        Image.open(data / "test/masks/0.png") as truth,
    ):
        expected = np.asarray(truth).repeat(3, 0).repeat(2, 1) // 255
        assert (np.asarray(made) == expected).mean() > 0.9


@pytest.mark.slow
def test_a_frozen_backbone_stays_as_published_and_only_the_head_travels(cluster, tmp_path):
    import timm

    cluster.up(1, workers=1)
    data = write_shapes(tmp_path / "all", 60)
    model = {"name": "resnet18", "pretrained": True, "freeze_backbone": True, "input_size": 64}
    terms = {"model": model, "optimiser": {"name": "adam", "batch_size": 8, "learning_rate": 0.01}}
    file = write_config(
        tmp_path / "tuned.toml", edges={"x": edge("n1", a=data)}, local_epochs=2, **terms
    )
    assert cluster.client.jobs.wait(cluster.client.fed.train(file)).state == "done"
    job = cluster.client.fed.show("tuned")
    assert all(item.received_bytes < 20_000 for item in job.rounds)
    ours = load_file(cluster.client.fed.export(job, tmp_path / "out").folder / "best.safetensors")
    published = timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict()
    changed = [name for name, item in published.items() if not np.array_equal(item, ours[name])]
    assert changed == ["fc.weight", "fc.bias"] and len(ours["fc.bias"]) == len(CLASSES)
    cluster.client.store.get(job.checkpoint, tmp_path / "head.safetensors")
    assert load_file(tmp_path / "head.safetensors").keys() == {*changed}
    rows = [*cluster.client.jobs.stream(cluster.client.jobs.submit("tuned", data / "test"))]
    assert np.mean([f"/{row.label}/" in row.path for row in rows]) == pytest.approx(
        job.rounds[-1].accuracy
    )


@pytest.mark.slow
def test_a_perfect_score_on_one_clients_one_class_does_not_replace_the_best(cluster, tmp_path):
    cluster.up(2, workers=1)
    client, (other,) = cluster.client, cluster.named("member")
    one_class = write_shapes(tmp_path / "a", classes=CLASSES[:1])
    all_classes = write_shapes(tmp_path / "b", 90, 30)
    edges = {"x": edge(cluster.leader, a=one_class), "y": edge(other, b=all_classes)}
    config = write_config(
        tmp_path / "f.toml", edges=edges, rounds=14, local_epochs=3, data={"classes": CLASSES}
    )
    job = client.fed.train(config)
    wait_for(lambda: client.jobs.show(job).done >= 6)
    cluster.kill(other)
    assert client.jobs.wait(job).state == "done"

    shown = client.fed.show(job)
    (last,), (best,) = shown.rounds[-1].evaluations, shown.best
    assert (last.clients, last.accuracy) == (1, 1)
    assert best.clients == 2 and best.accuracy > 0.9 and shown.model_round == best.round < 14
    said = " ".join(cluster.shoal("fed", "show", "f").stdout.split())
    assert f"round {best.round}, the best on test of 2 clients; the last round's score" in said
    exported = client.fed.export(job, tmp_path / "out").folder
    with safe_open(exported / "best.safetensors", "numpy") as weights:
        assert weights.metadata()["round"] == str(best.round)


@pytest.mark.slow
def test_edges_with_other_classes_each_get_a_model_and_curves_come_while_it_trains(
    cluster, tmp_path
):
    def curves():
        files = [*(tmp_path / "runs").glob("events.out.tfevents.*")]
        return read_events(files[0]) if files else {}

    cluster.up(1, workers=1)
    client = cluster.client
    shapes = write_shapes(tmp_path / "shapes", 90)
    roads = write_shapes(tmp_path / "roads", 60, classes=("lane", "pothole"))
    edges = {"x": edge("n1", a=shapes), "y": edge("n1", b=roads) | {"edge_rounds": 2}}
    terms = {"rounds": 10_000, "data": {"augment": True}}
    model = {"input_size": SIDE, "head_per_edge": True}
    file = write_config(tmp_path / "f.toml", edges=edges, model=model, **terms)
    with ThreadPoolExecutor() as pool:
        command = "fed", "train", file, "--device", "cpu", "--tensorboard", tmp_path / "runs"
        watching = pool.submit(cluster.shoal, *command, code=1)
        wait_for(lambda: ("personal/y/test/accuracy", 2) in curves() or watching.done())
        client.jobs.cancel("f")
        assert "was cancelled" in watching.result().stderr
    assert ("by_class/personal/y/test/recall/pothole", 2) in curves()
    assert ("edge/y/training_loss", 4) in curves()

    file = write_config(tmp_path / "g.toml", edges=edges, model=model, rounds=8)
    assert client.fed.train(file, tensorboard=tmp_path / "other").state == "done"
    shown = client.fed.show("g")
    assert shown.edge_classes == {"x": [*CLASSES], "y": ["lane", "pothole"]}
    assert shown.edge_models == {"x": "g-x", "y": "g-y"} and shown.rounds[-1].accuracy > 0.8
    assert "2: lane, pothole" in cluster.shoal("fed", "show", "g").stdout
    out = client.fed.export("g", tmp_path / "out").folder
    x, y = (load_file(out / f"personal/{name}/last.safetensors") for name in "xy")
    backbone = load_file(out / "backbone.safetensors")
    assert all((x[name] == one).all() and (y[name] == one).all() for name, one in backbone.items())
    assert x.keys() - backbone.keys() == {"head.weight", "head.bias"}
    assert (out / "personal/y/labels.txt").read_text() == "lane\npothole\n"
    rows = [*client.jobs.stream(client.jobs.submit("g-y", roads / "test"))]
    (last,) = (one for one in shown.rounds[-1].evaluations if one.edge == "y")
    assert np.mean([f"/{row.label}/" in row.path for row in rows]) == last.accuracy > 0.8


@pytest.mark.slow
def test_a_killed_edge_repeats_only_the_edge_round_under_way(cluster, tmp_path):
    def edge_round():
        found = re.search(r"edge round (\d+)", fed.show("hurt").edges["x"] or "")
        return int(found[1]) if found else 0

    cluster.up(1, workers=0)
    cluster.client.start_node("site", guest=True, workers=1)
    fed, jobs = cluster.client.fed, cluster.client.jobs
    edges = {"x": edge("site", a=write_shapes(tmp_path / "all", 300))}
    file = write_config(tmp_path / "f.toml", edges=edges, rounds=1, edge_rounds=36)
    assert jobs.wait(fed.train(file, name="calm")).state == "done"
    fed.train(file, name="hurt")
    wait_for(lambda: edge_round() > 10)
    cluster.kill("site")
    wait_for(lambda: not edge_round())
    cluster.up()
    assert wait_for(edge_round) > 10 and jobs.wait("hurt").state == "done"
    calm, hurt = (cluster.client.store.ls(f"fed/{item}/*")[0] for item in ("calm", "hurt"))
    assert calm.sha256 == hurt.sha256
    wait_for(lambda: not [*cluster.data("site").edge_checkpoints.iterdir()])


@pytest.mark.slow
@pytest.mark.skipif(may_have_gpu(), reason="it needs a machine without a GPU")
def test_a_client_that_lacks_the_wanted_gpu_fails_the_training_before_round_1(cluster, tmp_path):
    cluster.up(1, workers=1)
    file = write_config(
        tmp_path / "f.toml", edges={"x": edge("n1", a=write_shapes(tmp_path / "a"))}
    )
    said = cluster.shoal("fed", "train", file, "--device", "cuda", "--wait", code=1).stderr
    assert "client x/a on n1: the machine has no GPU" in said
