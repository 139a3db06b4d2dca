"""One GPU benchmark, on generated data. `gpu.py` runs each in a separate process, since a CUDA error is permanent."""

import inspect
import sys
import time
from functools import partial

import numpy as np
import torch
from common import format_milliseconds, measure_best_times, print_heading, print_row
from sklearn.datasets import load_sample_image
from sklearn.metrics import adjusted_rand_score

from snn_torch import SpikingClusterer, segment, segment_batch

# Type, features, clusters and rows.
SHAPES = [
    (np.uint8, 3, 8, 1 << 28),
    (np.uint8, 3, 100, 1 << 28),
    (np.float32, 16, 8, 1 << 25),
    (np.float32, 128, 100, 1 << 20),
    (np.uint16, 200, 100, 1 << 20),
]
DISTINCT = 1 << 16  # rows, which repeat to fill a shape
PEER_CHUNK = 1 << 27  # elements in a peer's largest temporary
HOST_BYTES = 1 << 28
SAMPLE_SIZE = 16_384
PEER_ITERATIONS = 20  # flash-kmeans would run 100 by default
RAW_PIXELS = {"colour": "none", "context": 0}


def make_rows(dtype, features, clusters, rows):
    """A photo's pixels, shuffled so that neighbours share no look-ups, or blobs."""
    rng = np.random.default_rng(0)
    if features == 3:
        return rng.permutation(load_sample_image("china.jpg").reshape(-1, 3))[:rows]
    centres = rng.uniform(1000, 9000, (clusters, features))
    return (centres[rng.integers(clusters, size=rows)] + rng.normal(0, 150, (rows, features))).astype(dtype)


def time_run(run, device):
    def run_and_synchronise():
        result = run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return result

    (seconds,), (result,) = measure_best_times([run_and_synchronise], 1)
    return seconds, result


def label_with_cdist(x, centres):
    chunks = x.split(PEER_CHUNK // max(centres.shape))
    return torch.cat([torch.cdist(chunk.float(), centres).argmin(1) for chunk in chunks])


def convert_for_flash_kmeans(x, unit):
    """To float16, its fastest type, and padded to a width that its matrix product takes."""
    width = max(16, 1 << (x.shape[-1] - 1).bit_length())
    return torch.nn.functional.pad(x.half() / unit, (0, width - x.shape[-1]))


def assign_with_flash_kmeans(x, centres):
    from flash_kmeans.assign_euclid_triton import euclid_assign_triton as assign

    needs_norms = "x_sq" in inspect.signature(assign).parameters
    return assign(x, centres, *([x.square().sum(2, dtype=torch.float32)] if needs_norms else []))


def label_with_flash_kmeans(x, centres):
    convert = partial(convert_for_flash_kmeans, unit=float(centres.abs().max()))
    chunks = x.split(PEER_CHUNK // max(16, x.shape[1]))
    return torch.cat([assign_with_flash_kmeans(convert(chunk[None]), convert(centres[None]))[0] for chunk in chunks])


def fit_with_flash_kmeans(x, clusters, sample_size=None):
    """The labels of [images, rows, features], after a fit of each image's sample or of all its rows."""
    from flash_kmeans import batch_kmeans_Euclid

    convert = partial(convert_for_flash_kmeans, unit=255.0)
    if sample_size is None:
        return batch_kmeans_Euclid(convert(x), clusters, max_iters=PEER_ITERATIONS)[0]
    sample = x[:, torch.randint(x.shape[1], (sample_size,), device=x.device)]
    centres = batch_kmeans_Euclid(convert(sample), clusters, max_iters=PEER_ITERATIONS)[1]
    step = max(1, 8 * PEER_CHUNK // (16 * x.shape[1]))
    chunks = zip(x.split(step), centres.split(step), strict=True)
    return torch.cat([assign_with_flash_kmeans(convert(chunk), chunk_centres) for chunk, chunk_centres in chunks])


def compare_peer(peer, seconds, device, score=None):
    """How many times as fast as a peer, and the peer's `score`. One that fails says why, and the rest go on."""
    try:
        peer_seconds, labels = time_run(peer, device)
    except Exception as error:
        return "not installed" if isinstance(error, ModuleNotFoundError) else f"failed: {type(error).__name__}"
    return f"{peer_seconds / seconds:.2f}x" + (f" ({score(labels)})" if score else "")


def time_resident_rows(model, sample, rows, device):
    """A line of the table, and whether the labels are the CPU's."""
    x = torch.from_numpy(sample).view(torch.uint8).to(device).repeat(rows // len(sample), 1)
    x, centres = x.view(torch.from_numpy(sample).dtype), torch.tensor(model.cluster_centers_, device=device).float()
    start = time.perf_counter()
    model.predict(x).max().item()
    first = time.perf_counter() - start
    seconds, labels = time_run(partial(model.predict, x), device)
    same = (labels[-len(sample) :].cpu().numpy() == model.labels_).mean()
    subset = x[: max(1, rows * 2 // model.n_clusters_)]
    soft = time_run(partial(model.memberships, subset), device)[0]
    peers = [
        compare_peer(partial(peer, x, centres), seconds, device) for peer in (label_with_cdist, label_with_flash_kmeans)
    ]
    rates = f"{len(x) / seconds / 1e6:,.0f}", *peers, f"{len(subset) / soft / 1e6:,.0f}"
    return (f"{len(x):,}", *rates, format_milliseconds(first), f"{same:.3%}"), same > 0.9999


def time_host_rows(model, sample, size, device):
    """The bare copies move the same bytes one after the other, from and to memory like the caller's, or pinned."""
    x = np.tile(sample, (max(1, size // sample.nbytes), 1))
    seconds, labels = time_run(partial(model.predict, x), device)
    values, host_labels = torch.from_numpy(x), torch.from_numpy(labels)
    device_values, device_labels = values.to(device, copy=True), host_labels.to(device, copy=True)
    bare = time_run(
        lambda: (device_values.copy_(values), torch.from_numpy(np.empty_like(labels)).copy_(device_labels)), device
    )[0]
    if device.type == "cuda":
        values, host_labels = values.pin_memory(), host_labels.pin_memory()
    same = (labels[-len(sample) :] == model.labels_).mean()
    pinned = time_run(lambda: (device_values.copy_(values), host_labels.copy_(device_labels)), device)[0]
    cells = f"{len(x):,}", f"{len(x) / seconds / 1e6:,.1f}", f"{bare / seconds:.0%}", f"{pinned / seconds:.0%}"
    return (*cells, f"{same:.3%}"), same > 0.9999


def time_labels(device, shrink):
    lines, agree = {time_resident_rows: [], time_host_rows: []}, True
    for dtype, features, clusters, rows in SHAPES:
        sample = make_rows(dtype, features, clusters, min(DISTINCT, max(rows // shrink, 512)))
        model = SpikingClusterer(clusters, n_init=1, max_epochs=5, device="cpu", random_state=0).fit(sample)
        model.set_params(device=device)
        for measure, size in (
            (time_resident_rows, max(rows // shrink, len(sample))),
            (time_host_rows, HOST_BYTES // shrink),
        ):
            cells, same = measure(model, sample, size, device)
            lines[measure].append((f"{dtype.__name__} x {features}", clusters, *cells))
            agree &= same
    shape, last = ("Shape", "Clusters", "Rows", "M labels/s"), "Same as CPU"
    for title, columns, measure in [
        (
            "Resident rows",
            ("Against cdist", "Against flash-kmeans", "M memberships/s", "First call, ms"),
            time_resident_rows,
        ),
        ("Host array to host labels", ("Of bare copies", "Of pinned copies"), time_host_rows),
    ]:
        print_heading(title, *shape, *columns, last)
        for cells in lines[measure]:
            print_row(*cells)
    print(f"\nBack end: {model.get_predictor().get_table(torch.from_numpy(sample)).kernel_type.__name__}")
    return agree


def make_photos(count, height, width, device):
    """Crops of two photos, each with its own colour balance."""
    rng = np.random.default_rng(0)
    sources = [
        torch.tensor(load_sample_image(name), device=device).movedim(2, 0) for name in ("china.jpg", "flower.jpg")
    ]
    photos = torch.empty(count, height, width, 3, dtype=torch.uint8, device=device)
    for index, photo in enumerate(photos):
        top, left = rng.integers(150, size=2)
        crop = sources[index % 2][None, :, top : top + 270, left : left + 480].float()
        resized = torch.nn.functional.interpolate(crop, (height, width), mode="bilinear")[0].movedim(0, 2)
        photo.copy_(resized * torch.tensor(rng.uniform(0.7, 1, 3), device=device))
    return photos


def compute_colour_error(photos, labels):
    """The mean over the first photos of the RMS distance from a pixel to its cluster's mean."""
    errors = []
    for photo, photo_labels in zip(photos[:32], labels[:32], strict=True):
        pixels, members = photo.view(-1, 3).float(), torch.nn.functional.one_hot(photo_labels.flatten().long()).float()
        means = members.T @ pixels / members.sum(0).clamp(min=1)[:, None]
        errors.append(float((pixels - members @ means).square().sum(1).mean().sqrt()))
    return f"{np.mean(errors):.2f}"


def time_photos(device, shrink):
    columns = "Images", "Size", "Options", "ms", "Images/s", "Colour error", "Against flash-kmeans", "Same as CPU"
    print_heading("Resident photos, with a fit each and 8 clusters", *columns)
    agree = True
    for count, height, width in (1000, 480, 640), (1, 3000, 4000):
        photos = make_photos(count, height, width, device) if shrink == 1 else make_photos(2, 60, 80, device)
        score = partial(compute_colour_error, photos)
        for name, options in ("raw pixels", RAW_PIXELS), ("defaults", {}):
            seconds, result = time_run(partial(segment_batch, photos, 8, random_state=0, **options), device)
            peer = partial(fit_with_flash_kmeans, photos.flatten(1, 2), 8, SAMPLE_SIZE)
            expected = segment(photos[-1].cpu(), 8, random_state=0, device="cpu", **options).labels
            same = float((result.labels[-1].cpu() == expected).float().mean())
            agree &= same > 0.999
            rates = format_milliseconds(seconds), f"{len(photos) / seconds:,.0f}", score(result.labels)
            size = f"{photos.shape[2]} x {photos.shape[1]}"
            print_row(len(photos), size, name, *rates, compare_peer(peer, seconds, device, score), f"{same:.3%}")
    return agree


def time_wide_fit(device, shrink):
    print_heading(
        "Fit and label resident rows of 128 features, 100 clusters",
        "Rows",
        "Through",
        "ms",
        "ARI",
        "Against flash-kmeans",
    )
    row_count, generator = max(1_000_000 // shrink, 1000), torch.Generator(device).manual_seed(0)
    classes = torch.randint(100, (row_count,), device=device, generator=generator)
    x = torch.randn(row_count + 100, 128, device=device, generator=generator)
    x = 20 * (x[100:] + x[classes])

    def score(labels):
        return f"{adjusted_rand_score(classes[:50_000].cpu(), labels.flatten()[:50_000].cpu()):.3f}"

    options = {"n_clusters": 100, "random_state": 0, "binding": False}
    runs = {
        "segment": lambda: segment(x[None], channel_axis=-1, **RAW_PIXELS, **options).labels,
        "SpikingClusterer": lambda: SpikingClusterer(**options).fit_predict(x),
    }
    for name, run in runs.items():
        seconds, labels = time_run(run, device)
        peer = compare_peer(partial(fit_with_flash_kmeans, x[None], 100), seconds, device, score)
        print_row(f"{row_count:,}", name, format_milliseconds(seconds), score(labels), peer)
    return True


def time_constants(device, shrink):
    """Those of `kernels/dispatch.py`."""
    photo = np.tile(load_sample_image("china.jpg"), (4 if shrink == 1 else 1, 1, 1))
    call_seconds = []
    for _ in range(2):
        start = time.perf_counter()
        segment(photo[:100], 8, device=device, random_state=0)
        call_seconds.append(time.perf_counter() - start)
    transfer_seconds = time_run(lambda: torch.from_numpy(photo).to(device, copy=True).cpu(), device)[0]
    print_heading('Constants of device="auto"', "First call, ms", "Later call, ms", "Transfer, ns per byte")
    print_row(*map(format_milliseconds, call_seconds), f"{1e9 * transfer_seconds / (2 * photo.nbytes):.3f}")
    return True


BENCHMARKS = {"constants": time_constants, "photos": time_photos, "labels": time_labels, "wide": time_wide_fit}

if __name__ == "__main__":
    benchmark_name, device_name = sys.argv[1:]
    if not BENCHMARKS[benchmark_name](torch.device(device_name), 1 << 14 if device_name == "cpu" else 1):
        sys.exit("labels differ from the CPU's")
