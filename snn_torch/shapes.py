"""Tensor aliases, and the glossary of axis names.

images    those of a batch, each with its own network; an image with fewer rows than others is padded
rows      patterns: table rows or pixels
features  input dimensions; each has a pool of receptive neurons
pools     distinct pools: 1 when every feature is coded alike, otherwise `features`
fields    receptive neurons in a pool; a smaller pool is padded with silent ones
levels    the values that a feature is quantised to
delays    subsynapses in a multiple synapse
synapses  fields x delays, flattened
neurons   spiking neurons, one per cluster; without a `restarts` axis, those of all restarts in sequence
restarts  independent networks that learn side by side
ticks     the fine time grid, on which input spikes and delays lie
steps     the coarser grid, on which a soma compares its potential with its threshold
"""

from jaxtyping import Float, Int32, Int64, Shaped, UInt8
from torch import Tensor

LEVELS = 256  # one byte, so that 8-bit pixels index a table directly
MIN_LEVELS = 32  # the length of a level histogram is a multiple of this

Patterns = Shaped[Tensor, "rows features"]
Levels = UInt8[Tensor, "rows features"]
ImageRows = Shaped[Tensor, "images rows features"]
ImageLevels = UInt8[Tensor, "images rows features"]
AnyRows = Shaped[Tensor, "*images rows features"]
RowCounts = Int64[Tensor, "images"]  # without the padding
InputSpikes = Float[Tensor, "rows features fields"]
PoolSpikes = Float[Tensor, "pools levels fields"]
Weights = Float[Tensor, "neurons features fields delays"]
Potentials = Float[Tensor, "rows neurons steps"]
Margins = Float[Tensor, "features levels steps neurons"]  # each feature's term of potential minus threshold
LevelHistograms = Float[Tensor, "neurons features levels"]
PerNeuron = Float[Tensor, "rows neurons"]
PerRestart = Float[Tensor, "restarts rows"]
Labels = Int32[Tensor, "rows"]
