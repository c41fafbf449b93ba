"""The CUDA graph path: on a GPU if there is one, and its logic everywhere, on fake graphs."""

import contextlib
from unittest import mock

import pytest
import torch

from tests.training.pipelines import DROPOUT_NETWORK, create_pipeline, create_task, write_model
from tuner.training import cuda_graphs
from tuner.training.device import compute_logits
from tuner.training.member import EAGER, PackMember, StepFunctions
from tuner.training.pack import Pack

BATCH_NORM_NETWORK = DROPOUT_NETWORK.replace("0.3", "0")
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def fake_graphs(monkeypatch):
    """Replace a graph by an object that records a step without running it, and replays the call."""

    class FakeGraph:
        def replay(self):
            PackMember.train_step(*self.args)

    @contextlib.contextmanager
    def capture(graph, stream):
        with mock.patch.object(PackMember, "train_step", lambda *a: setattr(graph, "args", a)):
            yield

    cuda = mock.MagicMock(CUDAGraph=FakeGraph, graph=capture, stream=contextlib.nullcontext)
    fake_torch = mock.Mock(wraps=torch, cuda=cuda, OutOfMemoryError=MemoryError)
    monkeypatch.setattr(cuda_graphs, "torch", fake_torch)
    monkeypatch.setattr(cuda_graphs, "_get_stream", lambda index: mock.Mock())


def create_tasks(pipeline, q=0.7, seed=0, **settings):
    variants = [
        {},
        {"batch_size": 64, "ema_decay": 0.99, "mixup_alpha": 1.0},
        {"method": "elr"},
        {"method": "relabel", "l1_penalty": 1e-5},
    ]
    return [
        create_task(pipeline, str(index), "gce", {"q": q}, seed + index % 2, **variant | settings)
        for index, variant in enumerate(variants)
    ]


def capture(pack, modes):
    return cuda_graphs.GraphCache(modes).create_runner(pack.members, pack._get_first_batch)


def train_to_end(pack, epoch_count=2):
    members = list(pack.members)
    for _ in pack.iter_epochs():
        if members[0].epoch == epoch_count:
            pack.members.clear()
    return [member.clone_state_dict() for member in members]


def test_new_and_reused_graphs_equal_the_eager_step(fake_graphs, tmp_path):
    data = {"source": "digits", "limit": 400}
    pipeline = create_pipeline(
        tmp_path, data=data, model=write_model(tmp_path, BATCH_NORM_NETWORK), training={"epochs": 3}
    )
    cache, graphs = cuda_graphs.GraphCache([EAGER]), []
    for settings in ({}, {"q": 0.3, "seed": 5, "lr": 0.02}, {"weight_decay": 0.1}):
        eager, graphed = (Pack(pipeline, create_tasks(pipeline, **settings)) for _ in range(2))
        graphed._graph_cache = cache
        torch.testing.assert_close(train_to_end(graphed), train_to_end(eager), rtol=0, atol=0)
        graphs.append({step.graph for step in cache.idle_steps})
        assert len({step.stream_index for step in cache.idle_steps}) == 4
    assert graphs[0] == graphs[1]
    assert not graphs[1] & graphs[2]
    assert cache.keep_reusable_steps(create_tasks(pipeline, weight_decay=0.1)[:1] * 2) == 1


def double_gradient(network, inputs):
    logits = compute_logits(network, inputs)
    return 2 * logits - logits.detach()


def raise_capture_error(network, inputs):
    network(inputs)
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize("forward", [double_gradient, raise_capture_error])
def test_mode_that_differs_from_the_eager_step_is_dropped(fake_graphs, tmp_path, caplog, forward):
    pipeline = create_pipeline(tmp_path)
    pack = Pack(pipeline, create_tasks(pipeline))
    initial_state = pack.members[0].clone_state_dict()
    assert capture(pack, [StepFunctions(forward)]) is None
    modes = [StepFunctions(forward), EAGER]
    assert capture(pack, modes) is not None
    assert modes == [EAGER]
    assert "runs more slowly" in caplog.text
    torch.testing.assert_close(pack.members[0].state_dict(), initial_state, rtol=0, atol=0)


def test_verify_updates_accepts_only_rounding_as_small_as_the_eager_step_has():
    exact, eager_error, graph_error = torch.eye(3)
    eager, rounded = exact + 0.5 * eager_error, exact + 0.5 * graph_error

    def verify_update(actual):
        updates = [{"network": update} for update in (actual, eager, exact)]
        cuda_graphs._verify_updates(updates[0], updates[1], lambda: updates[2])

    verify_update(rounded)
    for wrong in (0 * rounded, 2 * rounded, graph_error, exact + 0.7 * graph_error, rounded / 0):
        with pytest.raises(cuda_graphs.MismatchError):
            verify_update(wrong)


def test_one_compiled_network_serves_every_member_and_setting(tmp_path):
    compiled_graphs = []

    def record_graph(graph, _):
        compiled_graphs.append(graph)
        return graph.forward

    functions = StepFunctions(
        *(torch.compile(function, backend=record_graph, fullgraph=True) for function in EAGER)
    )
    pipeline = create_pipeline(tmp_path, model="cnn8", training={"batch_size": 8})
    tasks = [create_task(pipeline, str(q), "gce", {"q": q}) for q in (0.3, 0.5, 0.7)]
    pack = Pack(pipeline, [*tasks, create_task(pipeline)])
    for member in pack.members:
        member.train_step(pack._get_first_batch(member.batch_key), functions)
    assert len(compiled_graphs) == 3  # The network, and two losses.


@requires_gpu
@pytest.mark.parametrize("model", ["mlp", "cnn8", "dropout"])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("trial_count", [1, 10**6], ids=["graph", "compiled graph"])
def test_graphs_reach_the_eager_accuracy(tmp_path, monkeypatch, model, optimizer, trial_count):
    model = write_model(tmp_path) if model == "dropout" else model
    training = {"epochs": 10, "optimizer": optimizer, "lr": 0.02 if optimizer == "sgd" else 0.003}
    pipeline = create_pipeline(tmp_path, "cuda:0", model=model, training=training, noise=None)

    def train_and_test(pack):
        for _ in range(10):
            pack.train_epoch()
        predictions = pack.predict("test").argmax(2).cpu().numpy()
        return (predictions == pipeline.dataset.test.labels).mean(1)

    graphed = Pack(pipeline, create_tasks(pipeline), trial_count)
    actual = train_and_test(graphed)
    assert graphed._graph_runner is not None
    steps = list(graphed._graph_runner.captured_steps.values())
    graphed._graph_cache.idle_steps = steps
    reusing = Pack(pipeline, create_tasks(pipeline), trial_count)
    assert train_and_test(reusing) == pytest.approx(actual, abs=0.03)
    assert set(reusing._graph_runner.captured_steps.values()) == set(steps)
    monkeypatch.setattr(Pack, "capture_graphs", lambda _: None)
    expected = train_and_test(Pack(pipeline, create_tasks(pipeline)))
    assert actual == pytest.approx(expected, abs=0.03)
