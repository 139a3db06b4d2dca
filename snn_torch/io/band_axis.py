"""Which axis holds the bands of an array that has no axis metadata."""

_MAX_COLOUR_BANDS = 4
_MAX_VOLUME_BANDS = 16  # a longer last axis of a volume may be its width
# How much more elongated an image is with its bands last than with its bands first.
_SUSPICIOUS_ELONGATION, _DECISIVE_ELONGATION = 2.5, 8


def infer_channel_axis(shape: tuple[int, ...], band_count: int | None, is_in_batch: bool) -> int | None:
    """The last axis, the first, or None if the shape is ambiguous."""
    if shape[-1] == band_count:
        return -1
    if len(shape) > 3:
        may_be_width = shape[-1] > _MAX_VOLUME_BANDS and 2 * min(shape[:2]) < min(shape[-2:])
        return None if may_be_width or shape[1] == band_count else -1
    first, middle, last = shape
    if first == 1 != band_count and middle > _DECISIVE_ELONGATION * last:  # one line of spectra
        return -1
    if first == band_count or first <= _MAX_COLOUR_BANDS < last:
        return 0
    if last <= _MAX_COLOUR_BANDS:
        return -1
    elongation = max(first / middle, middle / first) / max(middle / last, last / middle)
    is_square_map = middle == last != first
    # Batches are mostly channel-first. A single image of this shape could also be a strip of a hyperspectral scene.
    if is_in_batch and (is_square_map or elongation >= _DECISIVE_ELONGATION):
        return 0
    return None if is_square_map or elongation > _SUSPICIOUS_ELONGATION else -1
