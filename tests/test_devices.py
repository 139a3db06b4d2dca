"""The CUDA path: on a GPU if there is one, and always on a fake device that refuses to mix with the CPU."""

import os
from contextlib import contextmanager
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score as ari
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from snn_torch import Head, SpikingClusterer, Term, segment, segment_batch
from snn_torch.kernels import dispatch
from snn_torch.kernels.interface import _tabulate_phi
from snn_torch.nn import chunks

CPU, CUDA = torch.device("cpu"), torch.device("cuda:0")
SYNCHRONISING = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "bincount", "equal"}


def is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "is_on_gpu", False)


def is_device(value):
    return isinstance(value, torch.device) or (isinstance(value, str) and value.startswith(("cpu", "cuda")))


class FakeCuda(TorchFunctionMode):
    """Computes on the CPU, but tags "CUDA" storage. It counts the operations that would synchronise."""

    synchronisation_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        kwargs.pop("pin_memory", None)
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        on_gpu = any(map(is_on_gpu, tensors))
        if function == torch.Tensor.device.__get__:
            return CUDA if on_gpu else function(*args)
        if function in (torch.Tensor.is_cpu.__get__, torch.Tensor.is_cuda.__get__):
            return on_gpu == (function == torch.Tensor.is_cuda.__get__)
        if name in ("copy_", "_parse_to", "device", "_has_compatible_shallow_copy_type", "__get__", "__set__"):
            return function(*args, **kwargs)
        devices = [CPU] if name == "cpu" else [torch.device(leaf) for leaf in leaves if is_device(leaf)]
        args, kwargs = tree_map(lambda leaf: "cpu" if is_device(leaf) else leaf, (args, kwargs))
        result = args[0].clone() if name == "__deepcopy__" else function(*args, **kwargs)
        if name in ("to", "cpu"):
            on_gpu = devices[0].type == "cuda" if devices else is_on_gpu(tensors[-1])
            if on_gpu != is_on_gpu(args[0]):
                result, self.synchronisation_count = result.clone(), self.synchronisation_count + 1
        elif on_gpu:
            assert name not in ("numpy", "__array__"), "numpy() of a CUDA tensor"
            assert all(is_on_gpu(tensor) or not tensor.ndim for tensor in tensors), f"{name} mixes devices"
            is_gather = name in ("__getitem__", "__setitem__") and len(tensors) > 1
            assert not (is_gather and args[0].dtype == torch.uint16), "CUDA cannot index uint16 by a tensor"
            self.synchronisation_count += name in SYNCHRONISING or (is_gather and tensors[1].dtype == torch.bool)
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and (devices[0].type == "cuda" if devices else on_gpu):
                leaf.untyped_storage().is_on_gpu = True
        return result


@pytest.fixture(params=["fake", "gpu"])
def fake_cuda(request, monkeypatch):
    """The active `FakeCuda`, or None on a real GPU."""
    if request.param == "gpu":
        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
        yield None
        return
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1 << 33, 1 << 33))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda device: 0)
    for name in ("Stream", "stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    if is_interpreted := os.environ.get("TRITON_INTERPRET") == "1":  # tests/kernels/test_triton.py sets it
        from triton.runtime.interpreter import InterpretedFunction

        run_kernel = InterpretedFunction.run

        def run_without_fake(*args, **kwargs):
            with torch._C.DisableTorchFunction():
                return run_kernel(*args, **kwargs)

        monkeypatch.setattr(InterpretedFunction, "run", run_without_fake)
    monkeypatch.setattr(dispatch, "_choose_gpu_backend", lambda device: "triton" if is_interpreted else "torch")
    _tabulate_phi.cache_clear()
    with FakeCuda() as fake:
        yield fake
    _tabulate_phi.cache_clear()


@contextmanager
def forbid_synchronisation(fake_cuda):
    if fake_cuda:
        fake_cuda.synchronisation_count = 0
        yield
        assert not fake_cuda.synchronisation_count
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("options", [{}, {"sample": "all", "batch_size": 30_000, "head": "possibilistic"}])
def test_a_resident_image_stays_on_the_gpu(fake_cuda, photo, options):
    expected = segment(photo, 4, random_state=0, **options)
    result = segment(torch.tensor(photo).to(CUDA), 4, mask=np.ones(photo.shape[:2], bool), random_state=0, **options)
    assert result.labels.device == result.memberships.device == CUDA
    assert ari(expected.labels.ravel(), result.labels.cpu().numpy().ravel()) > 0.99
    assert np.abs(expected.memberships - result.memberships.cpu().numpy()).mean() < 0.01


def test_host_rows_are_learnt_on_the_gpu_and_the_model_loads_anywhere(fake_cuda, blobs, tmp_path):
    x, classes = blobs([[0, 0], [10, 0], [0, 10]])
    model = SpikingClusterer(3, device="cuda", feature_range=(-5, 15), random_state=0)
    assert model.learner(x).batches.rows.levels.device == CUDA
    model.partial_fit(x[:300]).partial_fit(x[300:]).save(tmp_path / "model.pt")
    assert ari(classes, model.predict(x)) > 0.99
    np.testing.assert_allclose(SpikingClusterer.load(tmp_path / "model.pt").transform(x), model.transform(x), atol=1e-6)


@pytest.mark.parametrize("learning", ["averaging", "published"])
def test_both_rules_learn_terms_on_the_gpu(fake_cuda, blobs, learning):
    x, classes = blobs([[0, 0], [10, 10]], 20)
    terms = {0: {"near": Term.gaussian(0, 4), "far": Term.triangular(0, 10, 20)}}
    model = SpikingClusterer(2, learning=learning, terms=terms, max_epochs=5, device="cuda", random_state=0)
    assert ari(classes, model.fit(x).partial_fit(x).labels_) == 1


def test_the_dense_path_runs_on_the_gpu(fake_cuda, rng):
    x = torch.tensor(rng.random((30, 2)))
    network = SpikingClusterer(3, random_state=0).fit(x).network_
    expected = network.memberships(x)
    np.testing.assert_allclose(network.to(CUDA).memberships(x.to(CUDA)).cpu(), expected, atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"neighbourhood": "winner"}, {"binding": True}])
def test_a_training_step_does_not_wait_for_the_gpu(fake_cuda, blobs, options):
    x = blobs([[0, 0], [10, 0], [0, 10]])[0]
    learner = SpikingClusterer(3, device="cuda", batch_size=100, random_state=0, **options).learner(x)
    learner.learn_batch(next(learner.iterate_batches()))  # the first step of a process sends the neighbourhood's table
    before = learner.neurons.histograms
    with forbid_synchronisation(fake_cuda):
        for batch in learner.iterate_batches():
            learner.learn_batch(batch)
    assert not torch.equal(learner.neurons.histograms, before)
    with pytest.raises((AssertionError, RuntimeError)), forbid_synchronisation(fake_cuda):
        learner.end_epoch()


@pytest.mark.parametrize(
    ("dtype", "is_pinned"), [(torch.uint8, False), (torch.uint8, True), (torch.uint16, False), (torch.float32, False)]
)
def test_host_rows_stream_through_the_gpu_as_they_are(fake_cuda, photo, monkeypatch, dtype, is_pinned):
    monkeypatch.setattr(chunks, "_TRANSFER_BYTES", 2000)
    x = torch.empty(1501, 3, dtype=dtype, pin_memory=is_pinned).copy_(torch.tensor(photo.reshape(-1, 3)[::43][:1501]))
    model = SpikingClusterer(4, random_state=0).fit(x)
    memberships = model.memberships(x)
    assert torch.equal(model.set_params(device="cuda").predict(x), model.labels_)
    torch.testing.assert_close(model.memberships(x), memberships, rtol=0, atol=1e-3)
    assert torch.equal(model.predict(x.T.contiguous().T), model.labels_)


def test_a_bad_value_in_a_late_chunk_is_named(fake_cuda, rng, monkeypatch):
    monkeypatch.setattr(chunks, "_TRANSFER_BYTES", 1000)
    model = SpikingClusterer(2, random_state=0).fit(x := rng.random((500, 2))).set_params(device="cuda")
    x[400, 1] = np.inf
    with pytest.raises(ValueError, match="column 1 contains infinity, first in row 400"):
        model.predict(x)


def test_auto_takes_the_gpu_where_it_is_faster(fake_cuda, rng, threads):
    threads(2)
    model = SpikingClusterer(100, max_epochs=1, n_init=1, random_state=0).fit(rng.random((200, 16)))

    def choose_for(rows, device=CPU):
        return model.get_predictor().get_table(torch.zeros(1, 16).to(device).expand(rows, -1)).margins.device

    assert [choose_for(10**6), choose_for(10**8), choose_for(10, CUDA)] == [CPU, CUDA, CUDA]
    assert dispatch.choose_device("auto", CPU, cpu_seconds=50, byte_count=10**12) == CPU  # the copies cost more


def test_auto_without_a_gpu_is_the_cpu_and_a_named_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert dispatch.choose_device("auto", CPU, cpu_seconds=10**6) == CPU
    with pytest.raises(ValueError, match="finds 0 CUDA devices"):
        dispatch.choose_device("cuda")


@pytest.mark.parametrize("is_resident", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"binding": True},
        {"n_clusters": "auto"},
        {"colour": "lab"},
        {"colour": "spectral"},
        {"head": Head("possibilistic", reject=0.2)},
    ],
    ids=str,
)
def test_every_kind_of_model_learns_and_predicts_on_the_gpu(fake_cuda, blobs, options, is_resident):
    x = torch.tensor(blobs([[50, 50, 50], [200, 60, 60], [60, 60, 200]], 60, 5)[0]).byte()
    options = {"n_clusters": 3, "random_state": 0} | options
    expected = SpikingClusterer(**options).fit(x)
    model = SpikingClusterer(**options, device="cuda").fit(rows := x.to(CUDA) if is_resident else x)
    labels, memberships = model.predict(rows), model.memberships(rows)
    assert labels.device == memberships.device == model.transform(rows).device == rows.device
    assert ari(expected.labels_.numpy(), labels.cpu().numpy()) > 0.95
    assert (expected.memberships(x) - memberships.cpu()).abs().mean() < 0.02
    assert ari(expected.partial_fit(x).labels_.numpy(), model.partial_fit(rows).labels_.cpu().numpy()) > 0.95


@pytest.mark.parametrize("is_resident", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"context": 1}, {"context": 30, "binding": True}, {"context": 4, "head": Head("possibilistic", reject=0.2)}],
    ids=str,
)
def test_context_works_on_the_gpu(fake_cuda, rng, options, is_resident):
    colours = np.array([[50, 50, 50], [200, 60, 60], [60, 60, 200]])
    image = torch.tensor(colours[np.arange(48) // 16] + rng.normal(0, 8, (40, 48, 3))).byte()
    options = {"mask": rng.random((40, 48)) > 0.05, "random_state": 0} | options
    expected = segment(image, 3, **options)
    result = segment(pixels := image.to(CUDA) if is_resident else image, 3, device="cuda", **options)
    assert result.labels.device == result.memberships.device == pixels.device
    assert ari(expected.labels.flatten().numpy(), result.labels.flatten().cpu().numpy()) > 0.95


class OperationCounter(TorchDispatchMode):
    """On a GPU, each of these operations that is not a view is about one launch."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view
        return function(*args, **(kwargs or {}))


def create_photos(photo, count):
    return torch.tensor(np.stack([photo[index : index + 96, 2 * index : 2 * index + 128] for index in range(count)]))


@pytest.mark.parametrize("mode", ["defaults", "raw pixels", "masked floats", "list", "joint", "model"])
def test_launches_and_synchronisations_do_not_grow_with_the_batch(fake_cuda, photo, mode):
    if not fake_cuda:
        pytest.skip("the fake device does the counting")
    options = {"n_clusters": 4, "random_state": 0, "max_epochs": 6, "tol": 0, "joint": mode == "joint"}
    if mode == "model":
        options = {"model": segment(photo, 4, random_state=0).model}
    options |= {"colour": "none", "context": 0} if mode == "raw pixels" else {}
    counts = []
    for image_count in (2, 2, 12):  # the first call fills the caches
        images = create_photos(photo, image_count).to(CUDA)
        if mode == "masked floats":
            images, options["mask"] = images.permute(0, 3, 1, 2) / 255, images[..., 0] % 5 > 0
        fake_cuda.synchronisation_count = 0
        with OperationCounter() as counter:
            labels = segment_batch(list(images) if mode == "list" else images, **options).labels
        counts.append((counter.count, fake_cuda.synchronisation_count))
        assert labels[-1].device == CUDA
    # A rare step, such as replacing a centre that belongs to another cluster, may run for only one of the batches.
    assert counts[2][0] <= 1.1 * counts[1][0]
    assert counts[2][1] <= counts[1][1] + 2 < 80


@pytest.mark.parametrize("is_resident", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"colour": "none", "context": 0}, {"colour": "spectral", "context": 1}], ids=str
)
def test_a_batch_gets_the_labels_of_the_cpu(fake_cuda, photo, options, is_resident):
    images = create_photos(photo, 3)
    expected = segment_batch(images, 5, random_state=0, **options)
    result = segment_batch(
        pixels := images.to(CUDA) if is_resident else images, 5, random_state=0, device="cuda", **options
    )
    assert result.labels.device == result.memberships.device == pixels.device
    assert (result.labels.cpu() == expected.labels).float().mean() > 0.999
    np.testing.assert_allclose(result.models[2].cluster_centers_, expected.models[2].cluster_centers_, atol=0.1)


def test_many_rgb_rows_are_labelled_by_a_table_of_all_colours(fake_cuda, photo, monkeypatch):
    monkeypatch.setattr("snn_torch.nn.table._MIN_COLOUR_TABLE_ROWS", 0)
    x = torch.tensor(photo.reshape(-1, 3))
    model = SpikingClusterer(2, random_state=0).fit(x)
    assert torch.equal(model.predict(x.to(CUDA)).cpu(), model.labels_)
    assert "colour_labels" in vars(model.get_predictor().get_table(x.to(CUDA)))
