# Options of both commands; docs/commands.md describes them.
clusters: 8
binding: auto
colour: auto
context: auto
terms: null
seed: 0
device: auto
scale: auto
sample: auto
batch_size: null
output: null

mask: null
nodata: null
bands: null
merge: false
axes: null
series: null
columns: null
categorical: null
label: null
separator: null
decimal: auto
header: auto
array: auto

synapses:
  delays: 12
  delay_step: 1.0
  tau: 3.0
  tick: 0.03125
  step: 0.25

# The commands write all outputs. Hydra writes only the summary of a sweep.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${output_directory:${output}}
    subdir: ${hydra.job.num}
  job:
    chdir: false
  help:
    template: |
      ${hydra.help.header}

      Groups, chosen as GROUP=NAME:

      $APP_CONFIG_GROUPS
      Options, set as NAME=VALUE or GROUP.NAME=VALUE (with -m, NAME=A,B sweeps):

      $CONFIG
